"""Preparation of a sink's topics, and the facts about them that the sink depends on."""

from typing import Any, NamedTuple

from kafka.admin import ConfigResource

from streamens_connectors.kafka.client import (
    ConnectionSettings,
    create_missing_topics,
    translate_kafka_errors,
)


class OutputTopics(NamedTuple):
    """allows_null_keys : whether the predictions topic is known not to be compacted"""

    cluster_id: str
    allows_null_keys: bool


def prepare_output_topics(connection: ConnectionSettings, topics: list[str]) -> OutputTopics:
    """Create the missing `topics`. The first is the predictions topic."""
    with connection.open_admin_client() as admin:
        create_missing_topics(admin, topics)
        with translate_kafka_errors("describe the cluster"):
            cluster_id = admin.describe_cluster().get("cluster_id") or ""
            return OutputTopics(cluster_id, _fetch_cleanup_policy(admin, topics[0]) == "delete")


def _fetch_cleanup_policy(admin: Any, topic: str) -> str | None:
    """Return None if the broker denies access to the topic's configuration."""
    resource = ConfigResource("topic", topic, {"cleanup.policy": None})
    configs = admin.describe_configs([resource], config_filter="all")
    policy: str | None = (
        configs.get("topic", {}).get(topic, {}).get("cleanup.policy", {}).get("value")
    )
    return policy
