"""Benchmark the service on a real broker: throughput, label backlog, failover and memory growth.

python -m benchmarks.service [rate] [backlog] [takeover] [memory]
"""

import argparse
import contextlib
import gc
import itertools
import tempfile
import time
from pathlib import Path

import kafka
import msgspec

from benchmarks.measurement import read_memory_megabytes
from benchmarks.reporting import TargetChecker
from benchmarks.streams import generate_linear_drift
from tests.events import create_label_record, remove_label
from tests.kafka.broker import run_broker
from tests.kafka.topics import Topics
from tests.processes import Service, wait_until

PRODUCER_OPTIONS = {"batch_size": 1 << 18, "linger_ms": 20, "metrics_enabled": False}
ARRAY_SIZE = 200
CONFIG_DEFAULTS = {"source": {"client": {}}, "state": {"commit_every": 1}}


def generate_events(row_count, start=0):
    for batch_start in range(start, start + row_count, 100_000):
        X, y = generate_linear_drift(
            min(100_000, start + row_count - batch_start), feature_count=8, seed=batch_start
        )
        yield from X.assign(label=y, id=range(batch_start, batch_start + len(y))).to_dict("records")


def produce_records(topics, topic, records):
    with topics.open_producer(**PRODUCER_OPTIONS) as producer:
        for count, record in enumerate(records, 1):
            producer.send(topic, msgspec.json.encode(record))
            if count % 20_000 == 0:
                producer.flush()


def batch_into_arrays(records):
    return itertools.batched(records, ARRAY_SIZE, strict=False)


@contextlib.contextmanager
def start_topic_factory():
    """Start a broker, and yield a function that creates one-partition topics and a directory."""
    with run_broker() as broker, tempfile.TemporaryDirectory() as directory:
        yield lambda: Topics(broker, Path(tempfile.mkdtemp(dir=directory)), 1)


@contextlib.contextmanager
def run_service(topics, **tables):
    service = Service(topics.directory, topics.config(**CONFIG_DEFAULTS | tables))
    try:
        yield service
    finally:
        service.kill()


def measure_commit_seconds(service, row_count):
    """Return the seconds from shard assignment until `row_count` rows are committed."""
    wait_until(lambda: "took over" in service.log.read_text(), step=0.01)
    start_time = time.time()
    wait_until(lambda: service.get_metric("rows_total") >= row_count, 3000, step=0.5)
    return service.get_metric("last_commit_timestamp_seconds") - start_time


def measure_client_loop_seconds(topics, row_count):
    """Return the seconds that kafka-python takes to copy `row_count` messages to another topic."""
    options = {"bootstrap_servers": topics.broker.address, "metrics_enabled": False}
    with (
        kafka.KafkaConsumer(auto_offset_reset="earliest", **options) as consumer,
        topics.open_producer(**PRODUCER_OPTIONS) as producer,
    ):
        consumer.assign([kafka.TopicPartition(topics.events, 0)])
        start_time, count = time.perf_counter(), 0
        while count < row_count:
            for messages in consumer.poll(100, 5000).values():
                for message in messages:
                    producer.send(topics.labels, message.value)
                count += len(messages)
        producer.flush()
        return time.perf_counter() - start_time


def measure_throughput(create_topics, targets, row_count=500_000):
    topics = create_topics()
    produce_records(topics, topics.events, generate_events(row_count))
    client_rate = row_count / min(measure_client_loop_seconds(topics, row_count) for _ in range(2))
    with run_service(topics, source={"client": {}, "topics": [topics.events]}) as service:
        service_rate = row_count / measure_commit_seconds(service, row_count)
    print(f"client loop {client_rate:,.0f} messages a second; service {service_rate:,.0f}")
    targets.check_bounds(
        "the service's rate over the client loop's", service_rate / client_rate, minimum=0.6
    )


def measure_backlog(create_topics, targets, row_count=1_000_000):
    """Send all rows before any label, then measure commit intervals, restart time and joins."""
    topics = create_topics()
    produce_records(topics, topics.events, map(remove_label, generate_events(row_count)))
    with run_service(topics) as service:
        measure_commit_seconds(service, row_count)
        assert service.get_metric("waiting_rows") == row_count
        print(
            f"{row_count:,} pending rows take {read_memory_megabytes(service.process.pid):.0f} MB"
        )
        commit_times, extra_rows = set(), list(generate_events(2000, row_count))
        with topics.open_producer() as producer:
            for index, row in enumerate(extra_rows):
                producer.send(topics.events, msgspec.json.encode(remove_label(row)))
                time.sleep(0.005)
                if index % 20 == 0:
                    commit_times.add(service.get_metric("last_commit_timestamp_seconds"))
        sorted_times = sorted(commit_times)[1:]
        intervals = [after - before for before, after in itertools.pairwise(sorted_times)]
        targets.check_bounds(
            "the longest gap between commits, in seconds", max(intervals), maximum=1.5
        )
    produce_records(
        topics, topics.labels, map(create_label_record, [*generate_events(row_count), *extra_rows])
    )
    start_time = time.monotonic()
    with run_service(topics) as service:
        wait_until(service.shards)
        targets.check_bounds(
            "seconds to restore the pending rows after a restart",
            time.monotonic() - start_time,
            maximum=20,
        )
        wait_until(
            lambda: service.get_metric("learned_rows_total") and not service.get_metric("lag"),
            600,
            1,
        )
        time.sleep(3)
        joined_fraction = service.get_metric('join_outcomes_total{outcome="joined"') / (
            row_count + len(extra_rows)
        )
        targets.check_bounds("the fraction of labels joined", joined_fraction, minimum=0.999)


def measure_takeover(create_topics, targets):
    topics = create_topics()
    produce_records(topics, topics.events, generate_events(1000))
    with run_service(topics) as active:
        wait_until(lambda: active.get_metric("rows_total"))
        with run_service(topics) as standby:
            standby.wait_until_ready()
            active.kill()
            start_time = time.monotonic()
            wait_until(standby.shards)
            targets.check_bounds(
                "seconds for a standby to take over", time.monotonic() - start_time, maximum=20
            )


def measure_memory_growth(create_topics, targets, row_count=10_000_000, step=200_000):
    """Measure memory growth, with each label `step` rows late on a second topic."""
    topics, megabytes_by_row = create_topics(), {}
    with run_service(topics) as service:
        for start in range(0, row_count, step):
            rows = list(generate_events(step, start))
            produce_records(topics, topics.events, batch_into_arrays(map(remove_label, rows)))
            produce_records(
                topics, topics.labels, batch_into_arrays(map(create_label_record, rows))
            )
            wait_until(lambda: service.get_metric("learned_rows_total") >= start, 600, 0.5)
            megabytes_by_row[start + step] = read_memory_megabytes(service.process.pid)
        wait_until(lambda: service.get_metric("learned_rows_total") == row_count, 600, 0.5)
    peaks = [
        max(size for row, size in megabytes_by_row.items() if 0 <= stop - row < row_count / 5)
        for stop in (row_count // 5, row_count)
    ]
    print(f"peak memory: {peaks[0]:.0f} MB in the first fifth, {peaks[1]:.0f} MB in the last")
    targets.check_bounds("the growth of memory", peaks[1] / peaks[0], maximum=1.15)


def main():
    gc.set_threshold(100_000, 20, 100)  # Give the client loop the service's thresholds.
    parts = {
        "rate": measure_throughput,
        "backlog": measure_backlog,
        "takeover": measure_takeover,
        "memory": measure_memory_growth,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.service", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    selected_parts = parser.parse_args().parts or parts
    targets = TargetChecker()
    with start_topic_factory() as create_topics:
        for name in selected_parts:
            parts[name](create_topics, targets)
    targets.exit_with_status()


if __name__ == "__main__":
    main()
