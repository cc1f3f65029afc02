"""The service on files and on Kafka, compared with Quix Streams running river's forest.

Each worker is pinned to one core; the broker and this process share another. Every worker consumes
the same backlog of labelled events from one partition, and commits once a second with exactly-once
delivery. Accuracy covers the first `SCORED_EVENT_COUNT` events.
"""

import contextlib
import datetime
import itertools
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import kafka.errors
import msgspec

from benchmarks.measurement import (
    STREAMENS_EXECUTABLE,
    pin_to_core,
    read_peak_megabytes,
    wait_for_peak_megabytes,
)
from benchmarks.reporting import print_table
from benchmarks.service import (
    ARRAY_SIZE,
    CONFIG_DEFAULTS,
    batch_into_arrays,
    generate_events,
    produce_records,
    start_topic_factory,
)
from tests.events import build_file_service_config
from tests.processes import read_json_lines, write_toml

MODELS = ("forest", "mixture")
EVENT_COUNT = 1_000_000
SCORED_EVENT_COUNT = 50_000  # the peer is too slow for many more
MIN_MEASUREMENT_SECONDS = 8
PEER_NAME = "Quix Streams and river's forest"
KAFKA_SINGLE = "Kafka, one event a message"
KAFKA_ARRAYS = f"Kafka, arrays of {ARRAY_SIZE}"


class WorkerResult(NamedTuple):
    events_per_second: float
    accuracy: float
    peak_megabytes: float


class ServiceBenchmark:
    def __init__(self, create_topics):
        self._create_topics, self._input_topics = create_topics, create_topics()
        self._broker = self._input_topics.broker
        self._input_path = self._input_topics.directory / "events.jsonl"
        rows = list(generate_events(EVENT_COUNT))
        self._labels = [row["label"] for row in rows[:SCORED_EVENT_COUNT]]
        self._input_path.write_bytes(msgspec.json.Encoder().encode_lines(rows))
        self._single_event_topic = self._input_topics.events
        self._array_topic = self._input_topics.labels
        produce_records(self._input_topics, self._single_event_topic, rows)
        produce_records(self._input_topics, self._array_topic, batch_into_arrays(rows))

    @contextlib.contextmanager
    def _run_worker(self, command, log_path):
        with pin_to_core(), log_path.open("wb") as file:
            worker = subprocess.Popen(command, stderr=file, cwd=Path(__file__).parents[2])
        try:
            yield worker
        finally:
            worker.kill()
            worker.wait()

    def _compute_accuracy(self, predictions):
        scored = list(itertools.islice(predictions, SCORED_EVENT_COUNT))
        assert [record["id"] for record in scored] == list(range(SCORED_EVENT_COUNT))
        return (
            sum(record["prediction"] == self._labels[record["id"]] for record in scored)
            / SCORED_EVENT_COUNT
        )

    def measure_file_service(self, model):
        """Time the service from shard assignment to the end of the last commit."""
        directory = self._create_topics().folder
        tables = build_file_service_config(str(self._input_path), model={"kind": model})
        command = [STREAMENS_EXECUTABLE, "run", write_toml(directory / "run.toml", tables)]
        log_path = directory / "log"
        with self._run_worker(command, log_path) as worker:
            peak_megabytes = wait_for_peak_megabytes(worker)
            assert worker.returncode == 0, log_path.read_text()
        times = {
            record["message"]: datetime.datetime.fromisoformat(record["time"]).timestamp()
            for record in read_json_lines(log_path)
        }
        with (directory / "predictions.jsonl").open("rb") as file:
            accuracy = self._compute_accuracy(map(msgspec.json.decode, file))
        return WorkerResult(
            EVENT_COUNT / (times["finished"] - times["took over"]), accuracy, peak_megabytes
        )

    def measure_kafka_service(self, model, use_arrays):
        topics = self._create_topics()
        topic = self._array_topic if use_arrays else self._single_event_topic
        tables = topics.config(
            source=CONFIG_DEFAULTS["source"] | {"topics": [topic]},
            model={"kind": model},
            sink={"array_size": ARRAY_SIZE} if use_arrays else {},
            state=CONFIG_DEFAULTS["state"],
        )
        command = [STREAMENS_EXECUTABLE, "run", write_toml(topics.directory / "run.toml", tables)]
        return self._measure_kafka_worker(command, topics, ARRAY_SIZE if use_arrays else 1)

    def measure_quix_peer(self):
        topics = self._create_topics()
        arguments = [
            self._broker.address,
            topics.group,
            self._single_event_topic,
            topics.predictions,
        ]
        return self._measure_kafka_worker(
            [sys.executable, "-m", "benchmarks.peers.quix_forest", *arguments], topics, 1
        )

    def _measure_kafka_worker(self, command, topics, events_per_message):
        """Time a worker between two offset commits seen at the broker, which excludes start-up."""
        log_path, commit_times = topics.directory / "log", {}
        with (
            self._run_worker(command, log_path) as worker,
            self._broker.open_admin_client() as admin,
        ):
            while not _is_measurement_complete(commit_times):
                assert worker.poll() is None, log_path.read_text()
                if count := events_per_message * _get_committed_message_count(admin, topics.group):
                    commit_times.setdefault(count, time.monotonic())
                time.sleep(0.01)
            peak_megabytes = read_peak_megabytes(worker.pid)
        commit_times.pop(EVENT_COUNT, None)  # The last commit includes idle time.
        first_count, last_count = min(commit_times), max(commit_times)
        events_per_second = (last_count - first_count) / (
            commit_times[last_count] - commit_times[first_count]
        )
        return WorkerResult(
            events_per_second, self._compute_accuracy(topics.stream()), peak_megabytes
        )


def _get_committed_message_count(admin, group):
    try:
        offsets = admin.list_group_offsets(group)[group]
        return sum(max(committed.offset, 0) for committed in offsets.values())
    except kafka.errors.RetriableError:  # The group coordinator is created on first use.
        return 0


def _is_measurement_complete(commit_times):
    if max(commit_times, default=0) < SCORED_EVENT_COUNT:
        return False
    return (
        EVENT_COUNT in commit_times
        or max(commit_times.values()) - min(commit_times.values()) >= MIN_MEASUREMENT_SECONDS
    )


def measure_workers():
    with pin_to_core(0), start_topic_factory() as create_topics:
        benchmark, results = ServiceBenchmark(create_topics), {}
        for model in MODELS:
            results[model, "files"] = benchmark.measure_file_service(model)
            results[model, KAFKA_SINGLE] = benchmark.measure_kafka_service(model, use_arrays=False)
            results[model, KAFKA_ARRAYS] = benchmark.measure_kafka_service(model, use_arrays=True)
        # The peer runs last, so that JVM warm-up in the broker cannot count against it.
        return results | {(PEER_NAME, KAFKA_SINGLE): benchmark.measure_quix_peer()}


def report_comparison(targets):
    results = measure_workers()
    peer = results[PEER_NAME, KAFKA_SINGLE]
    print_table(
        ["worker", "through", "events a second", "times the peer", "accuracy", "peak MB"],
        [
            [
                name if name == PEER_NAME else f"`{name}`",
                transport,
                f"{result.events_per_second:,.0f}",
                f"{result.events_per_second / peer.events_per_second:.1f}",
                f"{100 * result.accuracy:.2f}",
                f"{result.peak_megabytes:.0f}",
            ]
            for (name, transport), result in results.items()
        ],
    )
    for transport, min_speedup in ((KAFKA_SINGLE, 3), (KAFKA_ARRAYS, 10)):
        speedup = results["forest", transport].events_per_second / peer.events_per_second
        targets.check_bounds(
            f"forest's speed over the peer's through {transport}", speedup, minimum=min_speedup
        )
    min_rate = min(
        result.events_per_second for (name, _), result in results.items() if name != PEER_NAME
    )
    targets.check_bounds(
        "the service's lowest speed over the peer's", min_rate / peer.events_per_second, minimum=2
    )
    for model in MODELS:
        accuracy_difference = 100 * (results[model, KAFKA_SINGLE].accuracy - peer.accuracy)
        targets.check_bounds(
            f"{model}'s accuracy minus the peer's, in points", accuracy_difference, minimum=0
        )
