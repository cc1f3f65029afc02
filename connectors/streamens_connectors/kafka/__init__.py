"""An exactly-once Kafka source and sink, and a publisher, built on kafka-python."""
