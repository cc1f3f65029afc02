"""Fixtures for the command line, the service and the Kafka broker."""

import json
import logging
import signal
import sys
from typing import NamedTuple

import pytest

from streamens import cli
from tests.kafka.broker import run_broker
from tests.kafka.topics import Topics
from tests.processes import Service, require_programs


class CommandResult(NamedTuple):
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str

    @property
    def results(self):
        """The parsed JSON lines of a command that must have succeeded."""
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The last line of standard error of a command that must have failed."""
        assert self.status != 0, self.out
        assert "Traceback" not in self.err
        return self.err.splitlines()[-1]


@pytest.fixture
def streamens(capsys, monkeypatch, tmp_path):
    """Return a function that runs the CLI in `tmp_path`, in-process to avoid start-up time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["streamens", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        stdout, stderr = capsys.readouterr()
        code = exit_info.value.code
        if isinstance(code, str):  # The interpreter would print it and exit with status 1.
            return CommandResult(1, stdout, f"{stderr}{code}\n")
        return CommandResult(code or 0, stdout, stderr)

    return run_cli


@pytest.fixture
def start_service(tmp_path):
    """Return a function that starts a `Service`, which is killed when the test ends."""
    services = []

    def create_service(tables, **options):
        services.append(Service(tmp_path, tables, **options))
        return services[-1]

    yield create_service
    for service in services:
        service.kill()
        print(service.log.read_text()[-3000:])


@pytest.fixture(scope="session")
def broker():
    require_programs(["java", "mvn"], "install Java 25 and Maven")
    with run_broker() as running_broker:
        yield running_broker


@pytest.fixture
def topics(broker, tmp_path):
    return lambda partitions=1: Topics(broker, tmp_path, partitions)
