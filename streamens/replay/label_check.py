"""Detection of a label column that holds measurements or ids, beyond a file's first rows."""

from streamens.data.classes import MAX_CLASSES
from streamens.errors import InputError
from streamens.pipeline.pipeline import Pipeline

# Before the end of the input, this many evictions are taken for a burst of junk labels.
MAX_BURST_EVICTIONS = 10_000
MAX_UNIQUE_LABEL_FRACTION = 0.75


def check_discrete_labels(pipeline: Pipeline, is_finished: bool) -> None:
    """Raise `InputError` if classes are being evicted, and most recent labels occurred once."""
    eviction_count = pipeline.evaluator.class_registry.epoch
    if eviction_count <= (0 if is_finished else MAX_BURST_EVICTIONS):
        return
    schema = pipeline.model.schema
    unique_count = schema.class_dictionary.count_unique_labels(schema.row_count - MAX_CLASSES)
    if unique_count > MAX_UNIQUE_LABEL_FRACTION * MAX_CLASSES:
        raise InputError(
            f"the labels are past the limit of {MAX_CLASSES} classes, and {unique_count} of the "
            f"last {MAX_CLASSES} occurred once; check that the label column is not continuous or "
            "an id, or set [data] classes"
        )
