"""Soak test of the service on a real broker, with drift, new classes, bad records and SIGKILL.

python -m benchmarks.soak [MINUTES] [MODEL]
"""

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from benchmarks.reporting import TargetChecker, print_table
from benchmarks.streams import generate_linear_drift
from tests.events import create_label_record, remove_label
from tests.kafka.broker import run_broker
from tests.kafka.topics import Topics
from tests.processes import Service

ROWS_PER_SECOND = 1000
LABEL_DELAY_SECONDS = 5
COLUMNS = ("memory in MB", "open files", "state in MB", "metric series", "µs a row")


class ResourceSample(NamedTuple):
    gauges: tuple[float, ...]  # the values of all `COLUMNS` but the last
    cpu_seconds: float
    row_count: float


def generate_rows(second, duration_seconds):
    """Return one second's rows.

    The class count grows from 2 to 6 in the first half of the run. The concept changes every 20 s.
    """
    class_count = 2 + min(10 * second // duration_seconds, 4)
    X, y = generate_linear_drift(20 * ROWS_PER_SECOND, 8, class_count, seed=second // 20)
    rows = X.assign(label=y).iloc[second % 20 :: 20]
    ids = range(second * ROWS_PER_SECOND, (second + 1) * ROWS_PER_SECOND)
    return rows.assign(id=ids).to_dict("records")


def sample_resources(service, directory):
    process, state_bytes = psutil.Process(service.process.pid), 0
    for path in directory.glob("state/*/all-*"):
        with contextlib.suppress(FileNotFoundError):
            state_bytes += path.stat().st_size
    series = [line for line in service.request("/metrics").text.splitlines() if line[0] != "#"]
    gauges = (process.memory_info().rss / 1e6, process.num_fds(), state_bytes / 1e6, len(series))
    return ResourceSample(gauges, sum(process.cpu_times()[:2]), service.get_metric("rows_total"))


def run_soak_test(topics, duration_seconds, model):
    """Return resource samples from the second half of the run, in which no worker is killed."""
    tables = topics.config(source={"client": {}}, state={"commit_every": 1}, model={"kind": model})
    service = Service(topics.directory, tables).wait_until_ready()
    rng, pending_batches, samples = random.Random(0), [], []
    kill_seconds = set(
        rng.sample(range(20, duration_seconds // 2 - 30), max(duration_seconds // 180, 1))
    )
    try:
        with topics.open_producer(linger_ms=20) as producer:
            start_time = time.monotonic()
            for second in range(duration_seconds + LABEL_DELAY_SECONDS):
                pending_batches.append(
                    generate_rows(second, duration_seconds) if second < duration_seconds else []
                )
                for row in pending_batches[-1]:
                    producer.send(topics.events, msgspec.json.encode(remove_label(row)))
                is_label_due = len(pending_batches) > LABEL_DELAY_SECONDS
                for row in pending_batches.pop(0) if is_label_due else ():
                    producer.send(topics.labels, msgspec.json.encode(create_label_record(row)))
                producer.send(topics.events, rng.choice([b"{oops", b"[1]", b"\xff"]))
                if second in kill_seconds:
                    service.kill()
                    service = Service(topics.directory, tables)
                if (
                    duration_seconds * 0.55 <= second < duration_seconds
                    and second % min(duration_seconds // 60, 10) == 0
                ):
                    samples.append(sample_resources(service, topics.directory))
                time.sleep(max(start_time + second + 1 - time.monotonic(), 0))
        topics.assert_exactly_once(duration_seconds * ROWS_PER_SECOND)
        rejected_records = topics.read(f"{topics.predictions}.rejected")
        assert len(rejected_records) == duration_seconds + LABEL_DELAY_SECONDS
    finally:
        service.kill()
    row_count = duration_seconds * ROWS_PER_SECOND
    print(f"{row_count:,} rows and labels processed exactly once, with {len(kill_seconds)} kills")
    return samples


def summarize_samples(samples):
    """Return the values of `COLUMNS`: each gauge's maximum, then the CPU time per row."""
    peaks = map(max, zip(*(sample.gauges for sample in samples), strict=True))
    first, last = samples[0], samples[-1]
    return [
        *peaks,
        1e6 * (last.cpu_seconds - first.cpu_seconds) / (last.row_count - first.row_count),
    ]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("minutes", nargs="?", type=int, default=30)
    parser.add_argument("model", nargs="?", default="mixture")
    arguments = parser.parse_args()
    if arguments.minutes < 2:
        parser.error(f"minutes must be at least 2, not {arguments.minutes}")
    with run_broker() as broker, tempfile.TemporaryDirectory() as directory:
        samples = run_soak_test(
            Topics(broker, Path(directory), 2), 60 * arguments.minutes, arguments.model
        )
    early_values = summarize_samples(samples[: len(samples) // 3])
    late_values = summarize_samples(samples[-len(samples) // 3 :])
    print_table(
        ["", *COLUMNS],
        [
            [name, *(f"{value:.0f}" for value in row)]
            for name, row in (("early", early_values), ("late", late_values))
        ],
    )
    targets = TargetChecker()
    for name, before, after in zip(COLUMNS, early_values, late_values, strict=True):
        targets.check_bounds(f"the growth of {name}", after / before, maximum=1.15)
    targets.exit_with_status()


if __name__ == "__main__":
    main()
