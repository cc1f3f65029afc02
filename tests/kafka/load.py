"""A continuous load on a service, for tests that inject failures."""

import contextlib
import json
import threading

from tests.events import create_label_record, generate_events, remove_label
from tests.processes import wait_until


@contextlib.contextmanager
def produce_continuously(topics):
    """Produce rows continuously, and each label 300 rows later. Yield the list of rows sent."""
    rows, stop = [], threading.Event()

    def send_records(producer, topic, records):
        for record in records:
            producer.send(topic, json.dumps(record).encode(), str(record["id"]).encode())

    def produce_rows():
        with topics.open_producer() as producer:
            while not stop.wait(0.1):
                rows.extend(generate_events(30, seed=len(rows), start=len(rows)))
                send_records(producer, topics.events, map(remove_label, rows[-30:]))
                send_records(producer, topics.labels, map(create_label_record, rows[-330:-300]))
            send_records(producer, topics.labels, map(create_label_record, rows[-300:]))

    thread = threading.Thread(target=produce_rows)
    thread.start()
    try:
        yield rows
    finally:
        stop.set()
        thread.join()


def wait_for_commits(*services):
    def count_commits():
        return sum(service.get_metric("commit_seconds_count") for service in services)

    initial_count = count_commits()
    wait_until(lambda: count_commits() >= initial_count + 2)
