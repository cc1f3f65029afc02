"""`streamens publish`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streamens.cli import options
from streamens.cli.terminal import print_notice
from streamens.errors import ConfigError, InputError


def publish_input(
    input_name: options.INPUT,
    topic: Annotated[str, typer.Option(metavar="NAME", help="The topic for rows.")],
    bootstrap: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Kafka broker.")
    ] = None,
    label_topic: Annotated[
        str | None, typer.Option(metavar="NAME", help="Send labels separately, to this topic.")
    ] = None,
    config_path: Annotated[
        Path | None,
        typer.Option(
            "--config", metavar="FILE", help="A service's config, for its connection and data."
        ),
    ] = None,
    overrides: options.OVERRIDES = None,
    label: options.LABEL = None,
    delay: options.DELAY = None,
    speed: options.SPEED = None,
    rate: options.RATE = None,
) -> None:
    """Send a file or scenario to a Kafka topic, as JSON messages."""
    from streamens.cli.overrides import load_scenario
    from streamens.connector_api.contracts import create_connector
    from streamens.replay.pacing import pace_batches
    from streamens.replay.publishing import Publisher
    from streamens.replay.scenario import COMMAND_LINE, open_input, read_to_end
    from streamens.settings import read_toml

    scenario = load_scenario(input_name, overrides, label, delay, config_path)
    source_table: dict[str, Any] = read_toml(config_path).get("source", {}) if config_path else {}
    table: dict[str, Any] = {
        key: source_table[key] for key in ("bootstrap", "client") if key in source_table
    }
    table |= {"bootstrap": bootstrap} if bootstrap else {}
    if "bootstrap" not in table:
        raise ConfigError("no broker is set; pass --bootstrap, or --config with a Kafka source")
    table |= {"kind": "kafka", "topic": topic, "label_topic": label_topic}
    connector = create_connector("publisher", table, config_path or COMMAND_LINE)

    batches = pace_batches(
        read_to_end(open_input(scenario, needs_labels=False)), scenario.data, speed, rate
    )
    publisher = Publisher(scenario.data, label_topic is not None, scenario.delay)
    print(f"Published {connector.send(publisher.iter_messages(batches)):,} messages.")
    for skipped in publisher.skipped:
        print_notice(f"skipped {skipped}")
    if publisher.n_skipped:
        raise InputError(f"{publisher.n_skipped:,} unreadable rows were not published")
