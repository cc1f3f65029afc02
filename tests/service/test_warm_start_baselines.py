"""The baselines of a service that starts from a trained model."""

import pytest

from streamens.evaluation.evaluator import Evaluator
from streamens.storage import container
from tests.events import (
    as_csv,
    as_json_lines,
    build_file_service_config,
    delay_labels,
    generate_events,
)
from tests.processes import write_toml


def find_latest_snapshot(state_directory):
    return max(state_directory.glob("all/all-*.streamens"))


@pytest.mark.parametrize("is_snapshot", [False, True])
def test_baselines_continue_from_warm_start_file(streamens, tmp_path, is_snapshot):
    rows = [
        row | {"label": "rare" if row["id"] % 10 == 9 else "common"} for row in generate_events(300)
    ]
    (tmp_path / "rows.csv").write_text(as_csv(rows[:200]))
    (tmp_path / "rows.jsonl").write_text(as_json_lines(delay_labels(rows[200:], 100)))
    config_path, model_path = tmp_path / "config.toml", tmp_path / "model"
    if is_snapshot:
        assert streamens("run", write_toml(config_path, build_file_service_config())).status == 0
        model_path = find_latest_snapshot(tmp_path / "state")
    else:
        assert streamens("replay", "rows.csv", "--model", "forest", "--save", "model").status == 0
    state = {"path": "warm", "warm_start": str(model_path)}
    tables = build_file_service_config("rows.jsonl", state=state, sink={"path": "warm.jsonl"})
    assert streamens("run", write_toml(config_path, tables)).status == 0

    snapshot, evaluator = container.read(find_latest_snapshot(tmp_path / "warm")), Evaluator()
    evaluator.restore_state(snapshot["pipeline"]["models"]["champion"]["evaluator"])
    overall = evaluator.get_summary().overall
    # The history ends with "rare", and all 100 rows are predicted before the next label.
    assert overall.scored_count == 100
    assert (overall.majority_accuracy, overall.no_change_accuracy) == (0.9, 0.1)
