"""A prediction's context is buffered with its row, and returns to the model with the label."""

import pytest

from streamens.pipeline.config import LearningConfig
from streamens.pipeline.pipeline import Pipeline
from tests.events import feed_records
from tests.pipeline.recording_model import RecordingModel

RECORDS = [
    {"id": 1, "a": 1},
    {"id": 2, "a": 2, "label": "x"},
    {"id": 3, "a": 3},
    {"id": 4, "a": 4},
    {"id": 6, "a": 6},
    {"id": 7, "a": 7},
    {"id": 4, "label": "y"},
    {"id": 3, "label": "x"},
    {"id": 1, "label": "x"},
]


@pytest.mark.parametrize("split_indices", [[], [3], [7], list(range(1, len(RECORDS)))])
def test_late_label_reads_the_context_of_its_prediction(split_indices):
    pipeline = Pipeline(LearningConfig(), RecordingModel(), "test")
    feed_records(pipeline, RECORDS, split_indices)
    assert [(row.first_feature, row.context) for row in pipeline.model.learned_rows] == [
        (2, None),
        (4, [2, 4, 0]),
        (3, [3, 3, 3]),
        (1, [0, 0, 0]),
    ]
    short, long = (len(pipeline.join.rows.entries[key].attachment) for key in "67")
    assert long == short + 4
