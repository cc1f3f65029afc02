"""Feeding NumPy arrays to a pipeline, which is much faster than feeding JSON messages."""

import streamens
from streamens.codecs.inference import TableProfile
from streamens.connector_api.contracts import Columns
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.pipeline import Pipeline

BATCH_ROWS = 8192


def create_array_pipeline(model=None):
    """Return a pipeline that encodes no predictions. The default model is a seeded forest."""
    return Pipeline(LearningConfig(), model or streamens.make("forest", seed=1), "test", False)


def feed_arrays(pipeline, X, y):
    """Predict and learn the rows of `X`, whose columns are named x0, x1 and so on."""
    for start in range(0, len(y), BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        cells = {f"x{column}": X[rows, column] for column in range(X.shape[1])}
        cells["label"] = y[rows].tolist()
        batch = Columns(cells, range(len(y[rows])), TableProfile(list(cells), "label"))
        pipeline.process_input(batch)
