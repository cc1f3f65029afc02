"""Structured logs: one JSON object per line, on standard error."""

import json
import logging
from typing import override

from pythonjsonlogger.core import RESERVED_ATTRS, LogData
from pythonjsonlogger.json import JsonFormatter


class _ServiceLogFormatter(JsonFormatter):
    """Writes "time", "level", "logger", "message", the `extra` fields and any "traceback".

    An `extra` field named "json" is an encoded object, whose keys are merged into the line.
    """

    def __init__(self) -> None:
        super().__init__(
            ["time", "levelname", "name", "message"],
            timestamp="time",
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
            # uvicorn attaches a copy of each message with terminal escape codes.
            reserved_attrs=[*RESERVED_ATTRS, "color_message"],
        )

    @override
    def process_log_record(self, log_data: LogData) -> LogData:
        merged_fields: LogData = json.loads(log_data.pop("json", "{}"))
        return merged_fields | log_data | {"level": log_data["level"].lower()}


def configure_json_logging() -> None:
    """Log JSON to standard error, from level INFO for streamens and WARNING for libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(_ServiceLogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("streamens").setLevel(logging.INFO)
    logging.getLogger("streamens_connectors").setLevel(logging.INFO)
    logging.captureWarnings(True)
