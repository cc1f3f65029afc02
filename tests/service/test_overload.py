"""The service with a slow sink, many HTTP clients or an empty kernel cache."""

import contextlib
import itertools
import resource
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest

from streamens.errors import UnavailableError
from streamens.service import commit_size
from streamens.service.config import HttpConfig
from streamens.service.http.server import run_http_server
from streamens.service.status import Status
from streamens_connectors.files.sink import FileSink
from tests.events import as_csv, build_file_service_config, generate_events
from tests.processes import find_free_port, read_json_lines, wait_until, write_toml

MONITORING_PATHS = ("/healthz", "/readyz", "/metrics")


def test_commit_shrinks_until_slow_sink_accepts_it(streamens, tmp_path, monkeypatch):
    fake_time, failed_sizes, commit_to_file = SimpleNamespace(seconds=0.0), [], FileSink.commit

    def commit_slowly(sink, commits):
        """Simulate 10 predictions per second, with a timeout of 25 seconds."""
        size = sum(len(outputs.predictions) for _, outputs in commits.values())
        fake_time.seconds += size / 10
        if size > 250:
            failed_sizes.append(size)
            raise UnavailableError("cannot commit within 25 s")
        commit_to_file(sink, commits)

    monkeypatch.setattr(FileSink, "commit", commit_slowly)
    monkeypatch.setattr(commit_size, "time", SimpleNamespace(monotonic=lambda: fake_time.seconds))
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(2400)))
    tables = build_file_service_config(state={"commit_every": "1h"})
    assert streamens("run", write_toml(tmp_path / "config.toml", tables)).status == 0
    assert failed_sizes == [2400, 300]
    predictions = read_json_lines(tmp_path / "predictions.jsonl")
    assert [prediction["id"] for prediction in predictions] == list(range(2400))


def test_commit_size_grows_after_fast_commits():
    size, limits = commit_size.AdaptiveCommitSize(), []
    size.message_count = 800
    with pytest.raises(UnavailableError), size.measure_commit():
        raise UnavailableError("fenced")
    for _ in range(3):
        size.message_count = size.remaining_count
        limits.append(size.message_count)
        with size.measure_commit():
            pass
    assert limits == [100, 200, 400]


def test_probes_and_commits_continue_with_more_clients_than_descriptors(start_service, tmp_path):
    rows = generate_events(20)
    (tmp_path / "rows.csv").write_text(as_csv(rows[:10]))
    service = start_service(
        build_file_service_config(source={"follow": True}, state={"commit_every": 0.05}),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512)),
    ).wait_until_ready()
    keep_alive_request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    stalled_request = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    requests = itertools.cycle([b"", keep_alive_request, stalled_request])
    with contextlib.ExitStack() as stack:
        for index, request in enumerate(itertools.islice(requests, 700)):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", service.port)))
            client.sendall(request)
            if request is keep_alive_request and index % 10 == 1:
                assert client.recv(12) == b"HTTP/1.1 200"
        assert [service.request(path).status_code for path in MONITORING_PATHS] == [200] * 3
        assert service.request("/predict", "POST", json={"a": 1}).status_code == 503
        with (tmp_path / "rows.csv").open("a") as file:
            file.write(as_csv(rows[10:], header=False))
        wait_until(lambda: service.get_metric("rows_total") == 20)
        assert service.get_metric("failures_total") == 0
    wait_until(lambda: service.request("/predict", "POST", json={"a": 1}).status_code == 200)


def test_metrics_answer_while_requests_fill_thread_pool(monkeypatch):
    port, release, blocked_calls = find_free_port(), threading.Event(), []

    def block_rendering(*_, **__):
        blocked_calls.append(None)
        release.wait()
        return ""

    monkeypatch.setattr("streamens.service.http.endpoints.render_page", block_rendering)
    with contextlib.ExitStack() as stack:
        stack.enter_context(run_http_server(HttpConfig(listen=port), Status(is_assigned=True)))
        stack.callback(release.set)
        for _ in range(50):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        wait_until(lambda: len(blocked_calls) >= 40)  # the size of Starlette's thread pool
        for path in MONITORING_PATHS:
            assert httpx.get(
                f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=60
            ).is_success


def test_sigterm_during_compilation_exits_0(start_service, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(10)))
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "empty-cache")}
    service = start_service(build_file_service_config(), environment=environment)
    wait_until(lambda: "Compiling" in service.log.read_text())
    assert service.stop() == 0
    assert read_json_lines(service.log)[-1]["message"] == "stopped during compilation"
    assert not (tmp_path / "state").exists()
