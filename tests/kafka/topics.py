"""The topics of one test, with helpers to produce to them and to read what is committed."""

import contextlib
import json
import secrets

import kafka

from streamens.pipeline.join.counts import JOIN_OUTCOMES
from streamens.storage import container
from tests.events import FOREST, create_label_record, remove_label
from tests.processes import wait_until


class Topics:
    def __init__(self, broker, directory, partition_count):
        self.broker, self.directory = broker, directory
        self.group = prefix = f"test-{secrets.token_hex(4)}"
        self.events, self.labels, self.predictions = (
            f"{prefix}-{name}" for name in ("in", "labels", "out")
        )
        broker.create_topics([self.events, self.labels, self.predictions], partition_count)

    def config(self, **tables):
        """Return a service config, with a short session timeout so that failover is fast."""
        source = {"kind": "kafka", "bootstrap": self.broker.address, "group": self.group}
        client = {"session_timeout_ms": 2500, "heartbeat_interval_ms": 300}
        defaults = {
            "source": source | {"topics": [self.events, self.labels], "client": client},
            "model": FOREST,
            "sink": {"kind": "kafka", "topic": self.predictions},
            "state": {"path": "state", "commit_every": 0.2},
        }
        return {name: defaults.get(name, {}) | tables.get(name, {}) for name in defaults | tables}

    def open_producer(self, **options):
        return contextlib.closing(
            kafka.KafkaProducer(bootstrap_servers=self.broker.address, **options)
        )

    def send(self, topic, records):
        with self.open_producer() as producer:
            for record in records:
                is_raw = isinstance(record, bytes | None)
                key = b"raw" if is_raw else str(record["id"]).encode()
                producer.send(topic, record if is_raw else json.dumps(record).encode(), key)

    def send_with_late_labels(self, rows):
        self.send(self.events, map(remove_label, rows))
        self.send(self.labels, map(create_label_record, rows))

    def read(self, topic=None):
        return list(self.stream(topic))

    def stream(self, topic=None):
        """Yield the committed records of `topic`, with arrays unpacked."""
        for message in self.iter_messages(topic):
            value = json.loads(message.value)
            yield from value if isinstance(value, list) else [value]

    def iter_messages(self, topic=None):
        """Yield the messages that a `read_committed` consumer can read now."""
        options = {"isolation_level": "read_committed", "fetch_max_wait_ms": 20}
        with kafka.KafkaConsumer(bootstrap_servers=self.broker.address, **options) as consumer:
            topic = topic or self.predictions
            partitions = [
                kafka.TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic)
            ]
            if not partitions:
                return
            consumer.assign(partitions)
            consumer.seek_to_beginning()
            end_offsets = consumer.end_offsets(partitions)
            while any(consumer.position(partition) < end for partition, end in end_offsets.items()):
                for batch in consumer.poll(100, 20_000).values():
                    yield from batch

    def read_committed_states(self):
        """Return, by path, the state of each snapshot that the group's offsets name."""
        with self.broker.open_admin_client() as admin:
            offsets = admin.list_group_offsets(self.group)[self.group]
        names = {
            offset.metadata.removeprefix("streamens:").split(",")[0] for offset in offsets.values()
        }
        return {
            path: container.read(path)
            for name in names
            for path in self.directory.glob(f"state/*/{name}")
        }

    def count_learned_rows(self):
        with contextlib.suppress(kafka.errors.KafkaError, container.SnapshotError):
            return sum(
                state["model"]["state"]["n_learned"]
                for state in self.read_committed_states().values()
            )
        return 0

    def assert_exactly_once(self, row_count):
        wait_until(lambda: self.count_learned_rows() >= row_count, step=0.3)
        assert sorted(prediction["id"] for prediction in self.read()) == list(range(row_count))
        join_counts = [
            state["pipeline"]["join"]["counts"] for state in self.read_committed_states().values()
        ]
        totals = {
            outcome: sum(counts[outcome] for counts in join_counts) for outcome in JOIN_OUTCOMES
        }
        assert {outcome: count for outcome, count in totals.items() if count} == {
            "joined": row_count
        }
        assert self.count_learned_rows() == row_count
