"""Timing, memory measurement, CPU pinning and running the CLI. Linux only."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

STREAMENS_EXECUTABLE = str(Path(sys.executable).with_name("streamens"))
AVAILABLE_CORES = sorted(os.sched_getaffinity(0))


class CommandResult(NamedTuple):
    wall_seconds: float
    peak_megabytes: float
    stdout: str


def time_call(function):
    """Return the wall-clock seconds that `function()` takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def read_memory_megabytes(pid, field="VmRSS"):
    """Return a memory field of /proc/<pid>/status, or 0 if the process has exited."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), 0.0)


def read_peak_megabytes(pid):
    return read_memory_megabytes(pid, "VmHWM")


def wait_for_peak_megabytes(process):
    """Wait for `process` to exit, and return its peak resident memory."""
    peak_megabytes = 0.0
    while process.poll() is None:
        peak_megabytes = max(peak_megabytes, read_peak_megabytes(process.pid))
        time.sleep(0.02)
    return peak_megabytes


def run_replay(path, *options, environment=None):
    """Run `streamens replay` in a subprocess. Exit with its stderr if it fails."""
    command = [STREAMENS_EXECUTABLE, "replay", *map(str, (path, *options))]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        peak_megabytes = wait_for_peak_megabytes(process)
        wall_seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(
                f"`{' '.join(command)}` exited with status {process.returncode}:\n{stderr.read()}"
            )
        return CommandResult(wall_seconds, peak_megabytes, stdout.read())


def run_replay_for_summary(path, *options):
    """Return the output of `streamens replay --json` for one model, and its peak memory in MB."""
    result = run_replay(path, "--json", *options)
    return json.loads(result.stdout), result.peak_megabytes


@contextlib.contextmanager
def pin_to_core(core_index=-1):
    """Restrict this thread, and the threads and processes that it starts, to one core."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {AVAILABLE_CORES[core_index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)
