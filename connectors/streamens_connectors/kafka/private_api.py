"""Every use of kafka-python's private attributes.

pyproject.toml pins its minor version, and tests/kafka/test_private_api.py fails if these change.
"""

from typing import Any


def disable_topic_auto_creation(consumer: Any) -> None:
    """Stop a subscription to a missing topic from creating it.

    kafka-python 3.0 accepts `allow_auto_create_topics`, but omits it from its metadata requests.
    """
    consumer._cluster.config["allow_auto_create_topics"] = False


def stop_sender_thread(producer: Any) -> None:
    """Stop the producer's I/O thread, which `close` leaves running if its flush times out."""
    producer._sender.force_close()
