"""Exactly-once delivery on a three-broker cluster that loses a broker."""

import pytest

from tests.kafka.broker import run_cluster
from tests.kafka.load import produce_continuously, wait_for_commits
from tests.kafka.topics import Topics
from tests.processes import require_programs, wait_until

pytestmark = pytest.mark.xdist_group("kafka")


def fetch_leaders(broker, topic):
    with broker.open_admin_client() as admin:
        (description,) = admin.describe_topics([topic])
    return {item["partition_index"]: item["leader_id"] for item in description["partitions"]}


def count_active_brokers(broker):
    with broker.open_admin_client() as admin:
        return sum(not item["is_fenced"] for item in admin.describe_cluster()["brokers"])


def test_exactly_once_across_loss_of_leader(start_service, tmp_path):
    require_programs(["java", "mvn"], "install Java 25 and Maven")
    with run_cluster(3) as brokers:
        wait_until(lambda: count_active_brokers(brokers[1]) == 3)
        test_topics = Topics(brokers[1], tmp_path, 3)
        # With one replica, this topic's partition on the killed broker has no leader at all.
        unreplicated_topic = f"{test_topics.events}-unreplicated"
        brokers[1].create_topics([unreplicated_topic], 3, replication_factor=1)
        source = {
            "bootstrap": [broker.address for broker in brokers.values()],
            "topics": [test_topics.events, test_topics.labels, unreplicated_topic],
        }
        service = start_service(
            test_topics.config(source=source | {"topics": source["topics"][:2]})
        )
        service.wait_until_ready()
        # The group coordinator also leads a partition of each input and output topic.
        leader_id = fetch_leaders(brokers[1], "__consumer_offsets")[0]
        for topic in (test_topics.events, test_topics.labels, test_topics.predictions):
            assert leader_id in fetch_leaders(brokers[1], topic).values()
        test_topics.broker = survivor = brokers[leader_id % 3 + 1]
        with produce_continuously(test_topics) as rows:
            wait_until(lambda: service.get_metric("learned_rows_total") > 0)
            brokers[leader_id].stop()
            row_count_at_kill = len(rows)
            wait_until(lambda: service.get_metric("learned_rows_total") > row_count_at_kill + 300)
            wait_for_commits(service)
        test_topics.assert_exactly_once(len(rows))

        assert -1 in fetch_leaders(survivor, unreplicated_topic).values()
        assert service.stop() == 0
        service = start_service(test_topics.config(source=source))
        wait_until(lambda: "has no leader" in service.probe_endpoint("/readyz").text)
        brokers[leader_id].start()
        test_topics.send(unreplicated_topic, [{"id": len(rows), "a": 1}])
        test_topics.send(test_topics.labels, [{"id": len(rows), "label": "up"}])
        test_topics.assert_exactly_once(len(rows) + 1)
