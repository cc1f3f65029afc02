"""Seeded input records, and helpers that run them through a pipeline or a file service."""

import itertools
import json

import numpy as np

import streamens
from streamens.connector_api.contracts import Messages, Outputs
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.pipeline import Pipeline

FOREST = {"kind": "forest", "seed": 1}


def generate_events(row_count, seed=0, start=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 2)).round(3).tolist()
    colours = rng.choice(["red", "dark blue", "green"], row_count).tolist()
    return [
        {"id": start + row, "a": a, "b": b, "colour": colour, "label": "up" if a > b else "down"}
        for row, ((a, b), colour) in enumerate(zip(values, colours, strict=True))
    ]


def remove_label(event):
    return {key: value for key, value in event.items() if key != "label"}


def create_label_record(event):
    return {"id": event["id"], "label": event["label"]}


def delay_labels(rows, delay):
    """Return unlabelled rows and label records, with each label `delay` rows after its row."""
    records = []
    for index, event in enumerate(rows):
        records += [
            remove_label(event),
            *map(create_label_record, rows[max(index - delay, 0) : max(index - delay + 1, 0)]),
        ]
    return records + [create_label_record(event) for event in rows[max(len(rows) - delay, 0) :]]


def as_csv(rows, header=True):
    lines = [",".join(rows[0])] * header + [",".join(map(str, row.values())) for row in rows]
    return "".join(f"{line}\n" for line in lines)


def as_json_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def build_file_service_config(path="rows.csv", **tables):
    """Return a file service's config tables, merged with `tables`."""
    base = {
        "source": {"kind": "file", "path": path},
        "model": FOREST,
        "sink": {"kind": "file", "path": "predictions.jsonl"},
        "state": {"path": "state"},
    }
    return {name: base.get(name, {}) | tables.get(name, {}) for name in base | tables}


def create_pipeline(model=None, **tables):
    model = model or streamens.make("forest", seed=1)
    return Pipeline(LearningConfig.model_validate(tables), model, "test")


def feed_records(pipeline, records, split_indices=()):
    """Process dicts or raw payloads in batches split at `split_indices`. Return parsed outputs."""
    payloads = [
        record if isinstance(record, bytes | None) else json.dumps(record).encode()
        for record in records
    ]
    outputs = Outputs.create_empty()
    for start, stop in itertools.pairwise([0, *split_indices, len(records)]):
        locations = [f"message {index}" for index in range(start, stop)]
        output = pipeline.process_input(Messages(payloads[start:stop], locations))
        pipeline.encoder.append_encoded(output, outputs)
    return outputs._replace(
        predictions=list(map(json.loads, outputs.predictions)),
        events=list(map(json.loads, outputs.events)),
        rejected=list(map(json.loads, outputs.rejected)),
    )
