"""A program that runs junk labels, large arrays and maps keyed by id in 2 GB of address space."""

import json
import os
import resource

MAX_BYTES = 2_000_000_000


def process_messages(pipeline, records):
    """Return the number of predictions and the rejections."""
    from streamens.connector_api.contracts import Messages

    payloads = [json.dumps(record).encode() for record in records]
    output = pipeline.process_input(Messages(payloads, ["message"] * len(payloads)))
    encoded = pipeline.encoder.encode_output(output)
    return len(encoded.predictions), list(map(json.loads, encoded.rejected))


def check_junk_labels(pipeline):
    from streamens.connector_api.contracts import Messages

    junk_rows = [{"a": 0, "label": f"junk{index}"} for index in range(1000)]
    assert process_messages(pipeline, junk_rows) == (1000, [])
    assert process_messages(pipeline, [{"a": 1, "label": "real"}]) == (1, [])
    assert "real" in pipeline.model.classes

    megabyte_array = [{"a": 1}] * 100_000
    prediction_count, (rejection,) = process_messages(pipeline, [megabyte_array])
    assert prediction_count == 0
    assert "100000 records times 1000 classes" in rejection["message"]
    (response,) = pipeline.predict_records(
        Messages([json.dumps(megabyte_array).encode()], ["body"])
    )
    assert response["message"] == rejection["message"]
    assert process_messages(pipeline, [megabyte_array[:2000]]) == (2000, [])


def check_maps_keyed_by_id(pipeline):
    """One record releases 5,000 pending rows, which have 50,000 feature names between them."""
    rows = [
        {"id": index, "t": index / 1000, "a": 1, "map": {f"{index}-{key}": 1 for key in range(10)}}
        for index in range(5000)
    ]
    assert process_messages(pipeline, [rows]) == (5000, [])
    later_rows = [{"id": -index, "t": 100 + index / 1000, "a": 1} for index in range(1, 500)]
    assert process_messages(pipeline, later_rows) == (len(later_rows), [])
    assert pipeline.model.n_learned == 5000
    assert process_messages(pipeline, [{"t": 101, "new": 1, "label": "ok"}]) == (1, [])
    assert {("a", "numeric"), ("new", "numeric")} <= set(pipeline.model.features)


def main():
    # BLAS reserves address space for each core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    from tests.events import create_pipeline

    check_junk_labels(create_pipeline())
    check_maps_keyed_by_id(
        create_pipeline(data={"time": "t"}, labels={"wait": 10, "default": "ok"})
    )


if __name__ == "__main__":
    main()
