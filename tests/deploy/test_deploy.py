"""The deployment files, validated with tools that need no container engine."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

import streamens as library
from deploy.grafana.build import build_dashboards
from streamens.service.application import open_source
from streamens.service.config import ServiceConfig, StateConfig
from streamens.settings import validate_table
from tests.events import generate_events
from tests.processes import find_free_port, require_programs, wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def assert_valid_config(text):
    path = Path("config.toml")
    assert open_source(
        validate_table(ServiceConfig, tomllib.loads(text), path), path
    ).settings.group


def test_alert_rules_pass_promtool_and_each_has_a_test():
    require_programs(["promtool"], "install Debian's prometheus package")
    directory = DEPLOY_DIRECTORY / "prometheus"
    run_checked("promtool", "check", "config", "prometheus.yml", cwd=directory)
    run_checked("promtool", "test", "rules", "alerts.test.yml", cwd=directory)
    alerts = set(re.findall(r"alert: (\w+)", (directory / "alerts.yml").read_text()))
    assert alerts == set(
        re.findall(r"alertname: (\w+)", (directory / "alerts.test.yml").read_text())
    )


def test_dashboard_json_is_up_to_date_and_parses():
    register_default_plugins()
    for path, text in build_dashboards().items():
        assert path.read_text() == text, "run python deploy/grafana/build.py"
        assert len(Dashboard.from_json(json.loads(text)).panels) == 16


def test_compose_file_is_valid_and_binds_only_loopback():
    require_programs(["docker-compose"], "put Docker's compose plugin on the PATH")
    stack = yaml.safe_load(
        run_checked("docker-compose", "-f", DEPLOY_DIRECTORY / "compose.yaml", "config")
    )
    services = stack["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {
        "127.0.0.1"
    }
    built_tags = [service["image"] for service in services if {"build", "image"} <= service.keys()]
    assert len(built_tags) == len(set(built_tags))
    mounts = [volume for service in services for volume in service.get("volumes", [])]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert_valid_config((DEPLOY_DIRECTORY / "config.toml").read_text())


def test_dockerfile_has_valid_copy_sources_model_names_and_non_root_user():
    text = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    for sources in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE):
        assert all((DEPLOY_DIRECTORY.parent / source).exists() for source in sources.split())
    assert set(re.search(r'ARG MODELS="(.*)"', text)[1].split()) <= library.MODELS.keys()
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["10001"]


def test_kubernetes_manifests_match_schemas():
    documents = list(
        yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes/streamens.yaml").read_text())
    )
    for document in documents:
        kubernetes_validate.validate(document, "1.32", strict=True)
    assert_valid_config(documents[0]["data"]["config.toml"])


def test_kubernetes_liveness_probe_outlasts_retries_and_not_ready_alert():
    documents = yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes/streamens.yaml").read_text())
    (deployment,) = (document for document in documents if document["kind"] == "Deployment")
    probe = deployment["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]
    groups = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text())["groups"]
    rules = {rule.get("alert"): rule for group in groups for rule in group["rules"]}
    alert_seconds = 60 * int(rules["StreamensNotReady"]["for"].removesuffix("m"))
    probe_seconds = probe["periodSeconds"] * probe["failureThreshold"]
    assert alert_seconds < StateConfig(path="state").give_up_after < probe_seconds


def test_systemd_unit_passes_systemd_analyze(tmp_path):
    require_programs(["systemd-analyze"], "install systemd")
    unit = (DEPLOY_DIRECTORY / "systemd/streamens.service").read_text()
    (tmp_path / "streamens.service").write_text(
        unit.replace("/opt/streamens/bin", shlex.quote(str(Path(sys.executable).parent)))
    )
    assert "streamens.service" not in run_checked(
        "systemd-analyze", "verify", tmp_path / "streamens.service"
    )


def iter_dashboard_queries():
    for path in (DEPLOY_DIRECTORY / "grafana/dashboards").iterdir():
        dashboard = json.loads(path.read_text())
        targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
        for target in targets + dashboard["annotations"]["list"]:
            query = target["expr"].replace("$job", "streamens")
            yield query.replace("$__rate_interval", "5m").replace("$__range", "5m")


@pytest.mark.xdist_group("kafka")
def test_prometheus_returns_data_for_every_dashboard_and_alert_query(
    topics, start_service, tmp_path
):
    require_programs(["prometheus", "promtool"], "install Debian's prometheus package")
    kafka_topics = topics()
    service = start_service(kafka_topics.config()).wait_until_ready()
    scrape_config = {
        "job_name": "streamens",
        "static_configs": [{"targets": [f"127.0.0.1:{service.port}"]}],
    }
    config = tmp_path / "prometheus.yml"
    config.write_text(
        yaml.dump({"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape_config]})
    )
    address = f"127.0.0.1:{find_free_port()}"
    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]
    prometheus = subprocess.Popen(["prometheus", *options], stderr=subprocess.DEVNULL)

    def has_data(query):
        try:
            response = httpx.get(
                f"http://{address}/api/v1/query", params={"query": query}, trust_env=False
            )
        except httpx.TransportError:
            return False
        assert response.status_code in (200, 503), response.text
        return response.is_success and any(
            series["value"][1] != "NaN" for series in response.json()["data"]["result"]
        )

    try:
        wait_until(lambda: has_data("streamens_rows_total"))
        label_with_escapes = 'a "class"\\\nwith} 1'
        rows = [
            row | {"label": label_with_escapes} if row["label"] == "down" else row
            for row in generate_events(6000)
        ]
        rows[3000:] = [row | {"a": row["b"] + 5, "b": row["a"] + 5} for row in rows[3000:]]
        for start in range(0, 6000, 100):
            kafka_topics.send_with_late_labels(rows[start : start + 100])
        kafka_topics.send(kafka_topics.events, [b"{oops"])
        assert service.request("/predict", "POST", json={"a": 1}).is_success
        wait_until(
            lambda: has_data(
                "sum(streamens_rejected_records_total) "
                "* sum(streamens_scored_rows_total + streamens_unanswered_rows_total) == 6000"
            )
        )
        wait_until(lambda: has_data("streamens_predict_seconds_count > 0"))
        assert [query for query in iter_dashboard_queries() if not has_data(query)] == []
        assert has_data(f"streamens_recall_ratio{{class={json.dumps(label_with_escapes)}}}")
        for name in set(
            re.findall(r"streamens_\w+", (DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text())
        ):
            assert has_data(name), name
        run_checked("promtool", "check", "metrics", input=service.request("/metrics").text)
    finally:
        prometheus.kill()
        prometheus.wait()
