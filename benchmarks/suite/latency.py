"""The latency of `/predict`, with the service on a real broker."""

import contextlib
import http.client
import statistics
import time

import msgspec

from benchmarks.reporting import print_table
from benchmarks.service import generate_events, produce_records, run_service, start_topic_factory
from tests.events import remove_label
from tests.processes import wait_until

REQUESTS_PER_SECOND = 100


def _measure_latency(service, request_count):
    """Return the median and 99th percentile in ms, at a fixed request rate.

    Each request is timed from its scheduled start, which avoids coordinated omission.
    """
    body, latencies = msgspec.json.encode(remove_label(next(generate_events(1)))), []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", service.port)) as connection:
        start_time = time.perf_counter()
        for index in range(request_count):
            scheduled_time = start_time + index / REQUESTS_PER_SECOND
            time.sleep(max(scheduled_time - time.perf_counter(), 0))
            connection.request("POST", "/predict", body)
            response = connection.getresponse()
            assert (response.status, b"prediction" in response.read()) == (200, True)
            latencies.append(1000 * (time.perf_counter() - scheduled_time))
    percentiles = statistics.quantiles(latencies, n=100)
    return f"{percentiles[49]:.1f}", f"{percentiles[98]:.1f}"


def _print_latency_table(create_topics, row_count=1_500_000, request_count=3000):
    """Measure latency while the service consumes a backlog, and while it is idle."""
    backlog_topics, rows = create_topics(), []
    produce_records(backlog_topics, backlog_topics.events, generate_events(row_count))
    for model in ("mixture", "forest"):
        source = {"client": {}, "topics": [backlog_topics.events]}
        with run_service(create_topics(), source=source, model={"kind": model}) as service:
            wait_until(lambda: service.get_metric("rows_total"))
            initial_row_count, start_time = service.get_metric("rows_total"), time.monotonic()
            busy_latency = _measure_latency(service, request_count)
            speed = (service.get_metric("rows_total") - initial_row_count) / (
                time.monotonic() - start_time
            )
            assert service.get_metric("lag"), "the backlog was consumed before the last request"
        idle_topics = create_topics()
        produce_records(idle_topics, idle_topics.events, generate_events(10_000))
        with run_service(idle_topics, model={"kind": model}) as service:
            wait_until(lambda: service.get_metric("rows_total") == 10_000)
            idle_latency = _measure_latency(service, request_count // 3)
        rows.append([f"`{model}`", f"{speed:,.0f}", *busy_latency, *idle_latency])
    columns = ["events a second", "/predict median, ms", "99th percentile", "idle median", "99th"]
    print_table(["model", *columns], rows)


def report_latency():
    with start_topic_factory() as create_topics:
        _print_latency_table(create_topics)
