"""Running the command line and the service in subprocesses."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

STREAMENS = str(Path(sys.executable).with_name("streamens"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def require_programs(programs, install_instructions):
    """Skip the test if a program is not on PATH. In CI, fail it, so that it cannot go unrun."""
    if missing := [program for program in programs if shutil.which(program) is None]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{missing} not found: {install_instructions}"
        )


def wait_until(condition, timeout_seconds=120, step=0.1):
    """Call `condition` every `step` seconds, and return its first truthy result.

    Fail on timeout, or as soon as a `Service` exits unexpectedly.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        for service in Service.running:
            assert service.process.poll() is None, service.log.read_text()
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(step)
    return result


def run_command(*arguments, **options):
    command = [STREAMENS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def format_toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(format_toml_pairs(value)) + "}"
    return json.dumps(value)


def format_toml_pairs(table):
    return [f"{key} = {format_toml_value(value)}" for key, value in table.items()]


def write_toml(path, tables):
    lines = []
    for name, table in tables.items():
        lines += [f"[{name}]", *format_toml_pairs(table)]
    path.write_text("\n".join(lines) + "\n")
    return path


def read_json_lines(path):
    """Parse a JSON Lines file, ignoring an incomplete last line. A missing file is empty."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Service:
    """A `streamens run` subprocess with its own HTTP port and log file."""

    running = set()  # noqa: RUF012

    def __init__(self, directory, tables, host="127.0.0.1", environment=None, **options):
        self.port = find_free_port()
        http = {"listen": f"{host}:{self.port}"} | tables.get("http", {})
        config = write_toml(directory / f"worker-{self.port}.toml", tables | {"http": http})
        self.log = directory / f"worker-{self.port}.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [STREAMENS, "run", config],
                stderr=log,
                env=os.environ | (environment or {}),
                **options,
            )

        Service.running.add(self)

    def request(self, path, method="GET", **options):
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.request(method, url, timeout=20, trust_env=False, **options)

    def probe_endpoint(self, path):
        """GET `path`. A connection error gives a response with status 599."""
        try:
            return self.request(path)
        except httpx.TransportError:
            return httpx.Response(599, json={"shards": []})

    def get_shards(self):
        return self.probe_endpoint("/readyz").json()["shards"]

    def wait_until_ready(self):
        wait_until(lambda: self.probe_endpoint("/readyz").status_code == 200)
        return self

    def get_metric(self, name):
        """Return the sum of the samples whose line starts with `streamens_<name>`."""
        lines = self.probe_endpoint("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"streamens_{name}")
        )

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        Service.running.discard(self)
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        Service.running.discard(self)
        self.process.kill()
        self.process.wait()
