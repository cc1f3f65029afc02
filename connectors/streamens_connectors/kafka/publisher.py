"""Sending messages to topics, for `streamens publish`."""

from collections.abc import Iterable
from typing import Any, override

import kafka

from streamens.connector_api import OutgoingMessage, Publisher
from streamens_connectors.kafka.client import (
    ConnectionSettings,
    TopicName,
    close_producer,
    create_missing_topics,
    translate_kafka_errors,
)

# The client's send queue is unbounded, so it is flushed after this many messages.
MAX_PENDING_MESSAGES = 20_000
FLUSH_TIMEOUT_SECONDS = 60


class KafkaPublisherSettings(ConnectionSettings):
    topic: TopicName
    label_topic: TopicName | None = None


class KafkaPublisher(Publisher):
    Settings = KafkaPublisherSettings

    def __init__(self, settings: KafkaPublisherSettings) -> None:
        super().__init__(settings)
        settings.validate_client_options()

    @override
    def send(self, messages: Iterable[OutgoingMessage]) -> int:
        settings, message_count = self.settings, 0
        row_topic, label_topic = settings.topic, settings.label_topic or settings.topic
        with settings.open_admin_client() as admin:
            create_missing_topics(admin, [row_topic, label_topic])
        producer = settings.create_client(kafka.KafkaProducer, {})
        try:
            with translate_kafka_errors("publish"):
                futures = []
                for key, value, is_label in messages:
                    # The client rejects a message with neither a key nor a value.
                    key = key or (None if value else b"")
                    futures.append(
                        producer.send(label_topic if is_label else row_topic, value, key)
                    )
                    message_count += 1
                    if len(futures) == MAX_PENDING_MESSAGES:
                        _flush_pending(producer, futures)
                _flush_pending(producer, futures)
        finally:
            close_producer(producer)
        return message_count


def _flush_pending(producer: Any, futures: list[Any]) -> None:
    """Wait for all sends, raise the first error, and clear `futures`."""
    producer.flush(FLUSH_TIMEOUT_SECONDS)
    for future in futures:
        if future.failed():
            raise future.exception
    futures.clear()
