"""Real Kafka brokers on loopback, from the jars that Maven resolves.

Run as a module, one broker serves on 127.0.0.1:9092 until Ctrl-C.
"""

import contextlib
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import kafka

from tests.processes import find_free_port

POM = Path(__file__).with_name("pom.xml")
CACHE_DIRECTORY = Path(__file__).parents[2] / ".kafka"
USER, PASSWORD = "streamens", "correct-horse-battery"


def find_missing_tools():
    return [tool for tool in ("java", "mvn") if shutil.which(tool) is None]


def fetch_jars():
    """Download the jars with Maven, unless they are already there for this `POM`."""
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    resolved_pom = CACHE_DIRECTORY / "pom.xml"
    with filelock.FileLock(CACHE_DIRECTORY / "lock"):
        if not resolved_pom.exists() or resolved_pom.read_bytes() != POM.read_bytes():
            shutil.rmtree(CACHE_DIRECTORY / "jars", ignore_errors=True)
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime"]
            output = f"-DoutputDirectory={CACHE_DIRECTORY / 'jars'}"
            subprocess.run(["mvn", "-q", "-B", "-f", POM, *goal, output], check=True)
            shutil.copy(POM, resolved_pom)


class Broker:
    """A broker with a plaintext listener on `address` and a SASL_SSL one on `secure_address`.

    `controllers` has the controller address of each node in the cluster, by node id.
    """

    def __init__(self, directory, port=None, node_id=1, controllers=None):
        fetch_jars()
        self.directory = Path(directory)
        self.address = f"127.0.0.1:{port or find_free_port()}"
        self.secure_address = f"127.0.0.1:{find_free_port()}"
        self.certificate = self.directory / "broker.pem"
        self.process = None
        self._create_certificate()
        controllers = controllers or {node_id: f"127.0.0.1:{find_free_port()}"}
        controller, self.replica_count = controllers[node_id], len(controllers)
        majority = self.replica_count // 2 + 1
        listeners = f"PLAINTEXT://{self.address},SASL_SSL://{self.secure_address}"
        protocols = "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT"
        login_module = "org.apache.kafka.common.security.plain.PlainLoginModule"
        jaas_config = f'{login_module} required user_{USER}="{PASSWORD}";'
        settings = {
            "process.roles": "broker,controller",
            "node.id": node_id,
            "controller.quorum.voters": ",".join(
                f"{key}@{value}" for key, value in controllers.items()
            ),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": protocols,
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": jaas_config,
            "ssl.keystore.location": self.directory / "broker.p12",
            "ssl.keystore.password": PASSWORD,
            "log.dirs": self.directory / "data",
            "log.retention.ms": -1,  # Tests produce messages with old timestamps.
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "default.replication.factor": self.replica_count,
            "min.insync.replicas": majority,
            "offsets.topic.replication.factor": self.replica_count,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": self.replica_count,
            "transaction.state.log.min.isr": majority,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
        }
        self._properties = self.directory / "server.properties"
        self._properties.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        format_arguments = ["format", "-t", "c3RyZWFtZW5zLXRlc3RzIQ", "-c", self._properties]
        subprocess.run(
            self._build_java_command("kafka.tools.StorageTool", *format_arguments),
            check=True,
            capture_output=True,
        )

    def _create_certificate(self):
        keystore_options = [
            "-keystore",
            self.directory / "broker.p12",
            "-storepass",
            PASSWORD,
            "-alias",
            "broker",
        ]
        subject = ["-dname", "CN=127.0.0.1", "-ext", "SAN=ip:127.0.0.1", "-keyalg", "EC"]
        for command in (
            ["-genkeypair", *subject],
            ["-exportcert", "-rfc", "-file", self.certificate],
        ):
            subprocess.run(
                ["keytool", *command, *keystore_options], check=True, capture_output=True
            )

    def _build_java_command(self, *arguments):
        return [
            "java",
            "-Xmx1g" if self.replica_count == 1 else "-Xmx256m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-cp",
            CACHE_DIRECTORY / "jars" / "*",
            *arguments,
        ]

    def start(self):
        with (self.directory / "broker.log").open("ab") as log:
            command = self._build_java_command("kafka.Kafka", self._properties)
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(kafka.errors.KafkaError), self.open_admin_client() as admin:
                if admin.describe_cluster()["brokers"]:
                    return
            time.sleep(0.3)
        self.stop()
        raise RuntimeError(f"Kafka did not start: {(self.directory / 'broker.log').read_text()}")

    def stop(self, kill=True):
        if kill:
            self.process.kill()
        else:
            self.process.terminate()
        self.process.wait()

    def open_admin_client(self):
        return contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=self.address))

    def create_topics(self, topics, partition_count=1, **options):
        with self.open_admin_client() as admin:
            topic_config = {"num_partitions": partition_count, "replication_factor": -1} | options
            admin.create_topics(dict.fromkeys(topics, topic_config), wait_for_metadata=True)


@contextlib.contextmanager
def run_broker(port=None):
    with tempfile.TemporaryDirectory(prefix="streamens-kafka-") as directory:
        broker = Broker(directory, port)
        broker.start()
        try:
            yield broker
        finally:
            broker.stop()


@contextlib.contextmanager
def run_cluster(broker_count):
    """Yield the brokers of a cluster by node id. Topics are replicated to all of them."""
    node_ids = range(1, broker_count + 1)
    controllers = {node_id: f"127.0.0.1:{find_free_port()}" for node_id in node_ids}
    with contextlib.ExitStack() as stack:
        brokers = {}

        def start_broker(node_id, directory):
            brokers[node_id] = Broker(directory, None, node_id, controllers)
            brokers[node_id].start()

        directories = [
            stack.enter_context(tempfile.TemporaryDirectory(prefix="streamens-kafka-"))
            for _ in node_ids
        ]
        try:
            # A broker answers only once a majority of the controllers is running.
            with ThreadPoolExecutor(broker_count) as executor:
                list(executor.map(start_broker, node_ids, directories))
            yield brokers
        finally:
            for broker in brokers.values():
                broker.stop()


if __name__ == "__main__":
    if find_missing_tools():
        raise SystemExit(f"install Java 25 and Maven; these are missing: {find_missing_tools()}")
    with run_broker(9092) as broker, contextlib.suppress(KeyboardInterrupt):
        print(
            f"Kafka is listening on {broker.address}. Ctrl-C stops it and deletes its data.",
            flush=True,
        )
        broker.process.wait()
