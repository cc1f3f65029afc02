"""Connection settings, timeouts for blocking calls, and translation of kafka-python's errors."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Annotated, Any

import kafka
import kafka.errors
from pydantic import Field

from streamens.connector_api import (
    ConfigError,
    ConfigSection,
    Names,
    Options,
    UnavailableError,
    format_suggestion,
    quote_value,
)
from streamens_connectors.kafka.private_api import stop_sender_thread

TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]

REQUEST_TIMEOUT_MS = 10_000
CLOSE_TIMEOUT_SECONDS = 3
# What the clients' constructors raise for invalid options.
_CONFIGURATION_ERRORS = (
    kafka.errors.KafkaConfigurationError,
    ValueError,
    TypeError,
    OSError,
    RuntimeError,
)
# The exactly-once guarantee depends on these, so users cannot set them.
_RESERVED_OPTIONS = {
    "acks",
    "auto_offset_reset",
    "bootstrap_servers",
    "enable_auto_commit",
    "enable_idempotence",
    "group_id",
    "group_instance_id",
    "isolation_level",
    "key_deserializer",
    "key_serializer",
    "partition_assignment_strategy",
    "transactional_id",
    "value_deserializer",
    "value_serializer",
}
_DEFAULT_OPTIONS = {
    "bootstrap_timeout_ms": REQUEST_TIMEOUT_MS,
    "reconnect_backoff_max_ms": 1000,
    "metrics_enabled": False,
    "batch_size": 1 << 18,
    "linger_ms": 20,
    "max_block_ms": REQUEST_TIMEOUT_MS,
}

# The client logs every retry. Persistent failures are raised, and the service logs those.
logging.getLogger("kafka").setLevel(logging.CRITICAL)


class ConnectionSettings(ConfigSection):
    """The brokers to connect to. `client` is passed to kafka-python, for TLS, SASL and tuning."""

    bootstrap: Annotated[Names, Field(min_length=1)]
    client: Options = Field(default_factory=dict)

    def validate_client_options(self) -> None:
        """Raise `ConfigError` if `client` has a reserved or unknown option."""
        valid_keys = {*kafka.KafkaConsumer.DEFAULT_CONFIG, *kafka.KafkaProducer.DEFAULT_CONFIG}
        for key in self.client:
            if key in _RESERVED_OPTIONS:
                raise ConfigError(
                    f"the Kafka setting {key!r} is reserved by streamens, and cannot be set"
                )
            if key not in valid_keys:
                suggestion = format_suggestion(key, sorted(valid_keys - _RESERVED_OPTIONS))
                raise ConfigError(
                    f"kafka-python has no setting {quote_value(key)}; "
                    f"{suggestion.partition(' Otherwise')[0]}"
                )

    def create_client(self, client_class: Any, defaults: dict[str, Any], **overrides: Any) -> Any:
        """Connect a consumer, producer or admin client, with the options that its class accepts.

        The user's `client` options replace `defaults`, and `overrides` replace both.
        """
        servers = [server.strip() for item in self.bootstrap for server in item.split(",")]
        options = {
            key: value
            for key, value in (_DEFAULT_OPTIONS | defaults | self.client).items()
            if key in client_class.DEFAULT_CONFIG
        }
        try:
            return client_class(bootstrap_servers=servers, **options | overrides)
        except _CONFIGURATION_ERRORS as error:
            raise ConfigError(f"the Kafka settings are invalid: {error}") from None
        except kafka.errors.KafkaError as error:
            advice = "check the address" + (" and the TLS and SASL settings" if self.client else "")
            raise UnavailableError(
                f"cannot connect to Kafka at {', '.join(servers)} ({error}); {advice}"
            ) from error

    def create_admin_client(self) -> Any:
        defaults = {"request_timeout_ms": REQUEST_TIMEOUT_MS}
        return self.create_client(kafka.KafkaAdminClient, defaults)

    @contextlib.contextmanager
    def open_admin_client(self) -> Iterator[Any]:
        admin = self.create_admin_client()
        try:
            yield admin
        finally:
            close_ignoring_errors(admin.close)


@contextlib.contextmanager
def translate_kafka_errors(action: str) -> Iterator[None]:
    """Raise `UnavailableError` for a `KafkaError`. `action` completes "cannot ..."."""
    try:
        yield
    except kafka.errors.KafkaError as error:
        raise UnavailableError(f"Kafka: cannot {action}: {error}") from error


def run_in_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Start `function` in a daemon thread.

    Some client calls have no timeout, and a hung executor thread would block the process's exit.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def wait_for_result[Result](future: Future[Result], timeout_seconds: float, action: str) -> Result:
    try:
        with translate_kafka_errors(action):
            return future.result(timeout_seconds)
    except TimeoutError:
        raise UnavailableError(f"Kafka: cannot {action} within {timeout_seconds:.0f} s") from None


def close_ignoring_errors(close: Callable[[], Any]) -> None:
    """Call `close` with a timeout. If it fails, the broker expires the session or transaction."""
    with contextlib.suppress(Exception):
        run_in_thread(close).result(CLOSE_TIMEOUT_SECONDS)


def close_producer(producer: Any) -> None:
    def close() -> None:
        try:
            producer.close(timeout=1)
        except kafka.errors.KafkaError:
            stop_sender_thread(producer)

    close_ignoring_errors(close)


def create_missing_topics(admin: Any, topics: list[str]) -> None:
    """Create the `topics` that do not exist, with the broker's default partitions and replicas."""
    with translate_kafka_errors("list topics"):
        missing_topics = sorted(set(topics) - set(admin.list_topics()))
    for topic in missing_topics:
        with (
            translate_kafka_errors(f"create the topic {topic}"),
            contextlib.suppress(kafka.errors.TopicAlreadyExistsError),
        ):
            admin.create_topics(
                {topic: {"num_partitions": -1, "replication_factor": -1}}, wait_for_metadata=True
            )
