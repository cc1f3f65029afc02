"""A model without kernels that records what the pipeline passes to it."""

from typing import NamedTuple

from streamens.data.block import NO_LABEL
from streamens.data.contexts import NO_CONTEXT
from streamens.models.base import Model
from streamens.models.block_estimator import BlockLearner


class LearnedRow(NamedTuple):
    first_feature: float
    label: object
    weight: float
    context: list[float] | None


class RecordingLearner(BlockLearner):
    """Predicts uniformly. A context repeats the row's first feature, once or twice."""

    def __init__(self, context):
        self._context = context
        self.learned_rows = []

    def allocate_arrays(self, shape):
        pass

    def count_context_values(self):
        return 3

    def create_runner(self, prototype_block):
        return self._run_block

    def _run_block(self, block):
        values, slots = self._context.served
        block.probabilities[:] = 1 / block.probabilities.shape[1]
        for row, value in enumerate(block.X[:, 0].tolist()):
            slot = slots[row] if len(slots) else NO_CONTEXT
            if block.y[row] != NO_LABEL:
                context = None if slot == NO_CONTEXT else values[slot, :3].tolist()
                label = self._context.schema.classes[block.y[row]]
                self.learned_rows.append(LearnedRow(value, label, block.w[row], context))
            elif block.predict[row] and slot != NO_CONTEXT:
                values[slot, :3] = [3, value, value] if value % 2 else [2, value, 0]

    def get_state(self):
        return {}

    def restore_state(self, state):
        pass


class RecordingModel(Model):
    def _create_learner(self, context):
        return RecordingLearner(context)

    @property
    def learned_rows(self):
        return self._learner.learned_rows
