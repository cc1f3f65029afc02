"""When the mixture's adaptive experts run. They are its costliest part, and often add nothing."""

import math

import msgspec

from streamens.jit.arrays import StructuredScalar


class SuspensionHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # The experts are suspended if, over this many served rows, they lower the loss by less than
    # `min_gain` of it. The sums behind that test keep `comparison_decay` of their earlier value.
    comparison_rows: float = msgspec.field(name="comparison_rows", default=1536.0)
    comparison_decay: float = msgspec.field(name="comparison_decay", default=0.6)
    min_gain: float = msgspec.field(name="min_gain", default=0.005)
    # Each consecutive suspension is `duration_factor` times longer, up to `max_duration` rows.
    first_duration: int = msgspec.field(name="first_duration", default=32_768)
    duration_factor: int = msgspec.field(name="duration_factor", default=3)
    max_duration: int = msgspec.field(name="max_duration", default=131_072)
    # After a suspension, the combiners that use the experts start this much loss behind.
    resume_loss: float = msgspec.field(name="resume_loss", default=60.0)
    # A suspension ends early when an interval's loss exceeds the usual loss by this factor, and
    # by this many standard deviations of the intervals' losses.
    drift_loss_factor: float = msgspec.field(name="drift_loss_factor", default=1.5)
    drift_deviations: float = msgspec.field(name="drift_deviations", default=4.0)
    loss_memory_rows: float = msgspec.field(name="loss_memory_rows", default=8192.0)


class Suspension(msgspec.Struct, forbid_unknown_fields=True):
    """The stored state of the schedule."""

    is_active: bool = msgspec.field(name="is_active", default=True)
    resume_at_step: int = msgspec.field(name="resume_at_step", default=0)
    duration: int = msgspec.field(name="duration", default=0)
    served_loss: float = msgspec.field(name="served_loss", default=0.0)
    baseline_loss: float = msgspec.field(name="baseline_loss", default=0.0)
    # Decayed sums over intervals: their rows, and the first two powers of their mean loss.
    history_rows: float = msgspec.field(name="history_rows", default=0.0)
    history_sum: float = msgspec.field(name="history_sum", default=0.0)
    history_square_sum: float = msgspec.field(name="history_square_sum", default=0.0)

    def update(
        self, totals: StructuredScalar, step: int, hyperparameters: SuspensionHyperparameters
    ) -> None:
        """Consume the loss sums in the gate's `totals`, and set `is_active`."""
        has_drifted = self._detect_drift(totals, hyperparameters)
        if not self.is_active:
            self.is_active = has_drifted or step >= self.resume_at_step
            self.served_loss = self.baseline_loss = 0.0
        elif totals.compared_row_count >= hyperparameters.comparison_rows:
            decay = hyperparameters.comparison_decay
            self.served_loss = decay * self.served_loss + float(totals.served_loss)
            self.baseline_loss = decay * self.baseline_loss + float(totals.first_combiner_loss)
            if self.served_loss < (1.0 - hyperparameters.min_gain) * self.baseline_loss:
                self.duration //= hyperparameters.duration_factor
            else:
                duration = hyperparameters.duration_factor * self.duration
                duration = max(duration, hyperparameters.first_duration)
                self.duration = min(duration, hyperparameters.max_duration)
                self.is_active, self.resume_at_step = False, step + self.duration
        else:
            return
        totals.compared_row_count = totals.served_loss = totals.first_combiner_loss = 0.0

    def _detect_drift(
        self, totals: StructuredScalar, hyperparameters: SuspensionHyperparameters
    ) -> bool:
        row_count = float(totals.scored_row_count)
        if not row_count:
            return False
        loss = float(totals.loss_sum) / row_count
        totals.scored_row_count = totals.loss_sum = 0.0
        has_drifted = False
        if self.history_rows:
            # The spread between intervals includes daily cycles and runs of similar rows.
            mean = self.history_sum / self.history_rows
            deviation = math.sqrt(max(self.history_square_sum / self.history_rows - mean**2, 0.0))
            threshold = mean + hyperparameters.drift_deviations * deviation
            has_drifted = loss > max(threshold, hyperparameters.drift_loss_factor * mean)
        decay = math.exp(-row_count / hyperparameters.loss_memory_rows)
        self.history_rows = decay * self.history_rows + row_count
        self.history_sum = decay * self.history_sum + row_count * loss
        self.history_square_sum = decay * self.history_square_sum + row_count * loss**2
        return has_drifted
