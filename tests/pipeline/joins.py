"""Helpers for tests of the label join."""

from streamens.pipeline.config import LearningConfig
from streamens.pipeline.join.counts import JOIN_OUTCOMES
from streamens.pipeline.pipeline import Pipeline
from streamens.storage import container
from tests.pipeline.recording_model import RecordingModel


def create_recording_pipeline(**tables):
    return Pipeline(LearningConfig.model_validate(tables), RecordingModel(), "test")


def get_learned_pairs(pipeline):
    """Return the first feature and the label of each row that a `RecordingModel` has learned."""
    return [(row.first_feature, row.label) for row in pipeline.model.learned_rows]


def get_nonzero_counts(pipeline):
    return {name: count for name in JOIN_OUTCOMES if (count := pipeline.join.counts[name])}


def save_and_restore(pipeline, segments, **tables):
    state = container.decode(container.encode(pipeline.get_state(segments.write)), "state")
    model = pipeline.model
    if not isinstance(model, RecordingModel):
        model = model.clone(include_attributes=True)
    restored = Pipeline(LearningConfig.model_validate(tables), model, "test")
    restored.restore_state(state, segments.read)
    return restored
