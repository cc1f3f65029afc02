"""The README and docs: examples run, links resolve, and every model and scenario is listed."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer.main

import streamens as library
from streamens import cli
from streamens.replay.scenario import find_bundled_scenarios
from streamens.service.application import open_source
from streamens.service.config import ServiceConfig
from streamens.settings import validate_table
from tests.events import as_csv, generate_events

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def collect_code_blocks(language):
    return [
        pytest.param(text, id=f"{page.name}-{index}")
        for page in PAGES
        for index, text in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        )
    ]


@pytest.mark.parametrize("program", collect_code_blocks("python"))
def test_python_examples_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(program, {})


@pytest.mark.parametrize("text", collect_code_blocks("toml"))
def test_toml_examples_validate_and_file_configs_run(text, streamens, tmp_path, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", "secret")
    (tmp_path / "inbox").mkdir()
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(50)))
    path, tables = tmp_path / "example.toml", tomllib.loads(text)
    path.write_text(text)
    if "input" in tables or tables.get("sink", {}).get("kind") == "file":
        assert streamens("replay" if "input" in tables else "run", path).status == 0
        return
    source = tables.get("source", {})
    if "kind" not in source:
        source |= {"kind": "kafka", "bootstrap": "127.0.0.1:9092", "topics": "in", "group": "g"}
    complete_config = {"sink": {}, "state": {"path": "state"}} | tables | {"source": source}
    assert open_source(validate_table(ServiceConfig, complete_config, path), path).settings


@pytest.mark.parametrize("script", collect_code_blocks("sh"))
def test_shell_commands_parse_and_scenario_replays_run(script, streamens):
    commands = typer.main.get_command(cli.app).commands
    for arguments in (shlex.split(line, comments=True) for line in script.splitlines()):
        if arguments and arguments[0].endswith("streamens"):
            commands[arguments[1]].make_context(arguments[1], arguments[2:])
            if arguments[1] == "replay" and arguments[2] in find_bundled_scenarios():
                assert streamens(*arguments[1:]).status == 0
        elif arguments[:1] == ["make"]:
            assert f"\n{arguments[1]}:" in (ROOT / "Makefile").read_text()


def test_relative_links_and_anchors_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_model_and_scenario_is_documented():
    for page, names in (("choosing.md", library.MODELS), ("replay.md", find_bundled_scenarios())):
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if f"`{name}`" not in text] == []
