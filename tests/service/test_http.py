"""The probes, `/predict` and access control."""

import time

import pytest
from starlette.testclient import TestClient

import streamens
from streamens.pipeline.summary import build_summary
from streamens.service import status as status_module
from streamens.service.config import HttpConfig
from streamens.service.http.auth import TOKEN_VARIABLE
from streamens.service.http.endpoints import create_app
from streamens.service.status import Status
from tests.events import (
    as_csv,
    build_file_service_config,
    create_pipeline,
    feed_records,
    generate_events,
)
from tests.processes import wait_until


def create_client(listens_on_loopback=True, host="127.0.0.1", shards=("all",)):
    """Return an in-process client whose Host header is `host`, and the status that it serves."""
    status, pipeline = Status(is_assigned=True), create_pipeline()
    feed_records(pipeline, generate_events(50))
    for shard in shards:
        status.publish_shard(shard, build_summary(pipeline), lambda: pipeline)
    app = create_app(HttpConfig(), status, listens_on_loopback)
    return TestClient(app, base_url=f"http://{host}"), status


def get_protected_status_codes(client, **options):
    return [
        client.post("/predict", json={"a": 1}, **options).status_code,
        client.get("/", **options).status_code,
    ]


def get_probe_status_codes(client):
    return [client.get(path).status_code for path in ("/healthz", "/readyz")]


def test_predict_uses_committed_model_and_changes_no_state(start_service, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(500)))
    service = start_service(
        build_file_service_config(source={"follow": True}, http={"max_body_bytes": 2000})
    )
    wait_until(lambda: service.get_metric("rows_total") == 500)
    model = streamens.load(sorted((tmp_path / "state/all").glob("all-*.streamens"))[-1])
    row = {"a": 2.0, "b": -1.0, "colour": "red"}

    def post_predict(**options):
        return service.request("/predict", "POST", **options)

    prediction = post_predict(json=row | {"id": "x", "label": "ignored"}).json()
    assert (prediction["id"], prediction["prediction"]) == ("x", "up")
    assert prediction["probabilities"] == model.predict_proba_one(row)
    assert prediction["model_version"].endswith(".500")
    batch = post_predict(json=[row, row]).json()
    assert [item["probabilities"] for item in batch] == [prediction["probabilities"]] * 2
    response = post_predict(content=b"{oops")
    assert (response.status_code, response.json()["reason"]) == (400, "bad_json")
    assert post_predict(json=[row, {"a": "text"}]).json()["position"] == "body#1"
    assert post_predict(json=[row] * 100).status_code == 413
    assert post_predict(content=iter([b" " * 1500] * 2)).status_code == 413
    assert service.request("/predict").status_code == 405
    assert service.get_metric("rows_total") == service.get_metric("learned_rows_total") == 500


@pytest.mark.parametrize("body", [{}, {"id": 1}, {"a": None}, {"color": "red"}, {"row": {"a": 1}}])
def test_predict_returns_422_for_record_without_known_feature(body):
    client, _ = create_client()
    response = client.post("/predict", json=[{"a": 1}, body | {"id": 2}])
    assert (response.status_code, response.json()["position"]) == (422, "body#1")
    assert "('a', 'b', 'colour')" in response.json()["error"]
    assert ("nearest match is 'colour'" in response.json()["error"]) == ("color" in body)


def test_predict_names_missing_features():
    client, _ = create_client()
    rows = [{"a": 1, "b": 2, "colour": "new"}, {"a": 1, "b": None, "color": "red"}, {"b": 1}]
    predictions = client.post("/predict", json=rows).json()
    assert [
        (prediction.get("missing_features"), prediction.get("missing_feature_count"))
        for prediction in predictions
    ] == [(None, None), (["b", "colour"], 2), (["a", "colour"], 2)]


def test_non_loopback_listener_requires_token_except_for_probes_and_metrics(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    client, _ = create_client(listens_on_loopback=False)
    assert get_protected_status_codes(client) == [401, 401]
    assert get_protected_status_codes(client, headers={"Authorization": "Bearer "}) == [401, 401]
    assert get_probe_status_codes(client) == [200, 200]
    assert client.get("/metrics").status_code == 200

    monkeypatch.setenv(TOKEN_VARIABLE, "s3cret")
    client, _ = create_client(listens_on_loopback=False)
    assert get_protected_status_codes(client) == [401, 401]
    for token, expected_code in (("wrong", 401), ("s3cret", 200)):
        headers = {"Authorization": f"Bearer {token}"}
        assert get_protected_status_codes(client, headers=headers) == [expected_code] * 2
    assert get_protected_status_codes(client, auth=("anyone", "s3cret")) == [200, 200]


@pytest.mark.parametrize(
    ("host", "expected_code"), [("localhost:9464", 200), ("rebound.example", 403)]
)
def test_loopback_listener_accepts_only_loopback_host_header(monkeypatch, host, expected_code):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    client, _ = create_client(host=host)
    assert get_protected_status_codes(client) == [expected_code] * 2


@pytest.mark.parametrize(
    ("shards", "query", "expected_code"),
    [((), "", 503), ("01", "", 400), ("01", "?shard=1", 200), ("01", "?shard=2", 503)],
)
def test_predict_serves_only_assigned_shards(shards, query, expected_code):
    client, _ = create_client(shards=shards)
    assert client.post(f"/predict{query}", json={"a": 1}).status_code == expected_code


def test_committed_pipeline_is_preloaded_only_after_recent_request(monkeypatch):
    client, status = create_client()
    pipeline, loaded_commits = create_pipeline(), []

    def publish_commit(name):
        def load_pipeline():
            loaded_commits.append(name)
            return pipeline

        status.publish_shard("all", build_summary(pipeline), load_pipeline)

    publish_commit("never requested")
    publish_commit("requested")
    assert loaded_commits == []
    assert client.post("/predict", json={"a": 1}).json()["model_version"] == "test.0"
    publish_commit("preloaded")
    assert loaded_commits == ["requested", "preloaded"]
    assert client.post("/predict", json={"a": 1}).status_code == 200
    monkeypatch.setattr(status_module, "PRELOAD_WINDOW_SECONDS", 0)
    publish_commit("after the preload window")
    assert loaded_commits == ["requested", "preloaded"]


def test_probes_fail_when_worker_is_failing_or_stalled():
    client, status = create_client()
    status.last_error, status.first_failure_time = "no broker", time.monotonic()
    assert get_probe_status_codes(client) == [200, 503]
    status.first_failure_time -= status_module.MAX_FAILURE_SECONDS + 1
    assert get_probe_status_codes(client) == [503, 503]
    status.last_error = status.first_failure_time = None
    status.last_heartbeat_time -= status_module.HEARTBEAT_TIMEOUT_SECONDS + 1
    assert get_probe_status_codes(client) == [503, 503]
