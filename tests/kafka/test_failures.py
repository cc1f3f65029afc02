"""Exactly-once delivery against a real broker, under worker, disk and broker failures."""

import json
import math
import random
import resource
import signal
import time
from operator import itemgetter

import pytest

from tests.events import generate_events
from tests.kafka.load import produce_continuously, wait_for_commits
from tests.processes import wait_until, write_toml

pytestmark = pytest.mark.xdist_group("kafka")


def test_exactly_once_across_twenty_sigkills(topics, start_service):
    test_topics, rng = topics(2), random.Random(0)
    # With no pause between commits, most kills fall inside one.
    tables = test_topics.config(state={"commit_every": 0.001})
    with produce_continuously(test_topics) as rows:
        for _ in range(20):
            service = start_service(tables).wait_until_ready()
            time.sleep(rng.uniform(0, 0.6))
            service.kill()
    start_service(tables)
    test_topics.assert_exactly_once(len(rows))


def test_arrays_go_to_shard_partition_across_sigkills(topics, start_service):
    test_topics = topics(3)
    state = {"commit_every": 0.001, "shard_by": "partition"}
    tables = test_topics.config(state=state, sink={"array_size": 4})
    with produce_continuously(test_topics) as rows:
        for _ in range(2):
            service = start_service(tables)
            wait_for_commits(service.wait_until_ready())
            service.kill()
    start_service(tables)
    test_topics.assert_exactly_once(len(rows))
    outputs = [
        (message.partition, prediction["id"])
        for message in test_topics.iter_messages()
        for prediction in json.loads(message.value)
    ]
    inputs = [
        (message.partition, int(message.key))
        for message in test_topics.iter_messages(test_topics.events)
    ]
    assert sorted(outputs, key=itemgetter(0)) == sorted(inputs, key=itemgetter(0))


@pytest.mark.parametrize(("shard_by", "shard_count"), [("none", 1), ("partition", 4)])
def test_exactly_once_across_join_sigstop_sigkill_and_shutdown(
    topics, start_service, shard_by, shard_count
):
    test_topics = topics(4)
    tables = test_topics.config(state={"shard_by": shard_by})

    def get_balanced_assignment(services):
        assignment = [service.get_shards() for service in services]
        counts = list(map(len, assignment))
        is_balanced = max(counts) == math.ceil(shard_count / len(services))
        return assignment if sum(counts) == shard_count and is_balanced else None

    def wait_for_rebalance(*services):
        assignment = wait_until(lambda: get_balanced_assignment(services))
        wait_for_commits(*services)
        return assignment

    with produce_continuously(test_topics) as rows:
        first = start_service(tables)
        (initial_shards,) = wait_for_rebalance(first)
        second = start_service(tables).wait_until_ready()
        retained_shards, _ = wait_for_rebalance(first, second)
        assert set(retained_shards) <= set(initial_shards)
        assert retained_shards

        first.process.send_signal(signal.SIGSTOP)
        wait_for_rebalance(second)
        first.process.send_signal(signal.SIGCONT)
        wait_for_rebalance(first.wait_until_ready(), second)

        second.kill()
        wait_for_rebalance(first)
        third = start_service(tables).wait_until_ready()
        assert first.stop() == 0
        wait_for_rebalance(third)
    test_topics.assert_exactly_once(len(rows))


def test_standby_failover_with_default_settings(topics, start_service):
    test_topics = topics()
    tables = test_topics.config(source={"client": {}}, state={"commit_every": 1})
    with produce_continuously(test_topics) as rows:
        active = start_service(tables).wait_until_ready()
        standby = start_service(tables).wait_until_ready()
        wait_for_commits(active)
        assert standby.get_shards() == []
        assert standby.request("/predict", "POST", json={"a": 1}).status_code == 503
        active.kill()
        wait_for_commits(standby)
    test_topics.assert_exactly_once(len(rows))


def test_exactly_once_across_broker_restart(topics, start_service, broker):
    test_topics = topics(2)
    service = start_service(test_topics.config())
    with produce_continuously(test_topics) as rows:
        wait_for_commits(service)
        broker.stop(kill=False)
        try:
            wait_until(lambda: service.probe_endpoint("/readyz").status_code == 503, 60)
        finally:
            broker.start()
        wait_for_commits(service.wait_until_ready())
    test_topics.assert_exactly_once(len(rows))


def test_recovery_from_full_disk_and_damaged_snapshot(topics, start_service):
    test_topics, unlimited = topics(2), resource.RLIM_INFINITY
    service = start_service(test_topics.config())
    with produce_continuously(test_topics) as rows:
        wait_for_commits(service)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (50_000, unlimited))
        wait_until(lambda: service.get_metric("failures_total") >= 2)
        assert service.probe_endpoint("/readyz").status_code == 503
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        wait_for_commits(service)

        assert service.stop() == 0
        (path,) = test_topics.read_committed_states()
        path.write_bytes(path.read_bytes()[:1000])
        wait_for_commits(start_service(test_topics.config()))
    test_topics.assert_exactly_once(len(rows))
    assert "snapshot_damaged" in [
        event["event"] for event in test_topics.read(f"{test_topics.predictions}.events")
    ]


def test_slow_batch_raises_max_poll_interval(topics, start_service, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, river.naive_bayes\n"
        "class Slow(river.naive_bayes.MultinomialNB):\n"
        "    def learn_one(self, x, y, w=1):\n"
        "        time.sleep(2.5 * (x.get('a') == 99))\n"
    )
    test_topics = topics()
    test_topics.send_with_late_labels(
        [{"id": n, "a": 99 * (n in (3, 4)), "label": "x"} for n in range(10)]
    )
    client = {
        "session_timeout_ms": 2500,
        "heartbeat_interval_ms": 300,
        "max_poll_interval_ms": 3000,
    }
    model = {"n_models": 1, "member": "slow.Slow"}
    service = start_service(
        test_topics.config(source={"client": client}, model=model),
        environment={"PYTHONPATH": str(tmp_path)},
    )
    test_topics.assert_exactly_once(10)
    assert "raising the poll interval" in service.log.read_text()


def test_poison_messages_are_rejected_once_across_restarts(topics, start_service):
    test_topics, rows = topics(), generate_events(10)
    for batch in (
        rows[:3],  # enough numbers to establish that `a` is numeric
        [b"{oops", None, b'{"a": "' + b"x" * 900_000 + b'"}'],
        rows[3:6],
        rows[6:],
    ):
        test_topics.send(test_topics.events, batch)
        service = start_service(test_topics.config())
        wait_until(
            lambda: (
                service.get_shards()
                and service.get_metric("commit_seconds_count")
                and not service.get_metric("lag")
            )
        )
        assert service.stop() == 0
    assert [prediction["id"] for prediction in test_topics.read()] == list(range(10))
    assert test_topics.count_learned_rows() == 10
    assert [
        (rejection["position"], rejection["reason"])
        for rejection in test_topics.read(f"{test_topics.predictions}.rejected")
    ] == [
        (f"{test_topics.events}/0/{offset}", reason)
        for offset, reason in enumerate(["bad_json", "empty_record", "not_a_number"], 3)
    ]


def test_deleted_offsets_stop_service_until_restore(topics, start_service, streamens, tmp_path):
    test_topics, rows = topics(), generate_events(200)
    test_topics.send_with_late_labels(rows[:100])
    service = start_service(test_topics.config())
    wait_until(lambda: test_topics.count_learned_rows() == 100)
    service.stop()
    with test_topics.broker.open_admin_client() as admin:
        admin.delete_groups([test_topics.group])
    test_topics.send_with_late_labels(rows[100:])

    config = write_toml(tmp_path / "config.toml", test_topics.config())
    error = streamens("run", config).error
    assert "no commit names one" in error
    assert streamens("restore", config, error.rstrip("`").split()[-1]).status == 0
    start_service(test_topics.config())
    test_topics.assert_exactly_once(200)
