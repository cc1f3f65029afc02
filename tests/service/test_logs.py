"""The keys and values of the JSON log lines."""

import datetime
import json
import re
import subprocess
import sys

from tests.events import as_csv, build_file_service_config, generate_events
from tests.processes import run_command, write_toml

# A subprocess keeps the logging configuration out of the test process.
PROGRAM = """
import logging
from streamens.service.logs import configure_json_logging

configure_json_logging()
logger = logging.getLogger("streamens.test")
logger.info("rows: %d", 3, extra={"shard": "all", "color_message": "dropped"})
logger.warning("event", extra={"json": b'{"event":"new_class","time":1.5,"row":7}'})
logging.getLogger("library").info("below the level for libraries")
try:
    1 / 0
except ZeroDivisionError:
    logger.exception("failed")
"""


def test_log_lines_have_standard_keys_extra_fields_and_traceback():
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
    )
    info, warning, error = entries = list(map(json.loads, process.stderr.splitlines()))
    for entry in entries:
        assert datetime.datetime.fromisoformat(entry.pop("time")).tzinfo == datetime.UTC
        assert entry.pop("logger") == "streamens.test"
    assert info == {"level": "info", "message": "rows: 3", "shard": "all"}
    assert warning == {"level": "warning", "message": "event", "event": "new_class", "row": 7}
    assert error.pop("traceback").endswith("ZeroDivisionError: division by zero")
    assert error == {"level": "error", "message": "failed"}


def test_logs_hold_no_feature_values(tmp_path):
    rows = generate_events(9000)
    for row in rows[6000:]:
        row |= {"a": 987654 + row["a"], "colour": "private-category"}
    for row in rows[-100:]:
        row["b"] = "private-text"
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    process = run_command("run", write_toml(tmp_path / "config.toml", build_file_service_config()))
    assert "private-category" in (tmp_path / "predictions.events.jsonl").read_text()
    assert "private-text" in (tmp_path / "predictions.rejected.jsonl").read_text()
    for expected in ("new_category", "feature_drift", "not_a_number, first at"):
        assert expected in process.stderr
    assert not re.search(r"private-|[^.\d]98765\d\.|dark blue", process.stderr)
