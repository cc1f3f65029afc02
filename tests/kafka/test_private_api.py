"""The private attributes of kafka-python that the connector uses still have their effect."""

import kafka
import pytest

from streamens_connectors.kafka.private_api import disable_topic_auto_creation, stop_sender_thread

pytestmark = pytest.mark.xdist_group("kafka")


def test_subscription_does_not_create_missing_topic(topics):
    test_topics = topics()
    broker = test_topics.broker
    protected_topic, control_topic = f"{test_topics.events}-a", f"{test_topics.events}-b"
    with kafka.KafkaConsumer(bootstrap_servers=broker.address) as consumer:
        disable_topic_auto_creation(consumer)
        consumer.subscribe([protected_topic])
        consumer.poll(1500)
    # The broker does create topics on demand, and has caught up once this send succeeds.
    test_topics.send(control_topic, [b"{}"])
    with broker.open_admin_client() as admin:
        assert {protected_topic, control_topic} & set(admin.list_topics()) == {control_topic}


def test_stop_sender_thread_ends_producer_thread(broker):
    producer = kafka.KafkaProducer(bootstrap_servers=broker.address)
    assert producer._sender.is_alive()
    stop_sender_thread(producer)
    producer._sender.join(30)
    assert not producer._sender.is_alive()
    producer.close(timeout=1)
