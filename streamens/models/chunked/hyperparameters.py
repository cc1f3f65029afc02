"""The chunk ensembles' hyperparameters. A saved model stores them, so the defaults can change."""

from typing import Annotated

import msgspec

from streamens.models.vote_hyperparameters import (
    DEFAULT_VOTE_HYPERPARAMETERS,
    Decay,
    PositiveCount,
    VoteHyperparameters,
)
from streamens.parameters import Rate, UnitFraction


class ChunkHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Every setting of the chunk ensembles that is not a constructor parameter."""

    vote: VoteHyperparameters = msgspec.field(name="vote")
    # The minimum number of rows between fits of the learner that predicts during the first chunk.
    min_warmup_interval_rows: PositiveCount = msgspec.field(name="min_warmup_interval_rows")
    # The factor per chunk on a member's moving average of errors.
    member_error_decay: Decay = msgspec.field(name="member_error_decay")
    # A vote weight is significant if it is at least this fraction of the largest.
    significant_weight_fraction: UnitFraction = msgspec.field(name="significant_weight_fraction")

    # The archive.
    # The factor per chunk on the ensemble's moving average of errors.
    ensemble_error_decay: Decay = msgspec.field(name="ensemble_error_decay")
    # A difference in error is significant above this many standard errors.
    drift_sigmas: float = msgspec.field(name="drift_sigmas")
    # The number of rows on which archived members are compared with each other.
    archive_comparison_rows: PositiveCount = msgspec.field(name="archive_comparison_rows")

    # The Learn++ models.
    # A candidate with an error above 0.5 is refitted to a new sample, up to this many fits in all.
    max_fit_attempts: PositiveCount = msgspec.field(name="max_fit_attempts")
    # The maximum number of rows per class among which SMOTE searches for neighbors.
    max_smote_candidates: Annotated[int, msgspec.Meta(ge=2)] = msgspec.field(
        name="max_smote_candidates"
    )
    # Learn++.NIE draws at least `chunk_size` / max(`bag_size`, this) rows of the majority class.
    min_undersampling_divisor: PositiveCount = msgspec.field(name="min_undersampling_divisor")

    # The resampled models.
    # After the first chunk, a member's weight is its accuracy to this power.
    accuracy_exponent: PositiveCount = msgspec.field(name="accuracy_exponent")
    # The value of `sample` if it is None and `replace` is false.
    default_subsample: UnitFraction = msgspec.field(name="default_subsample")
    # Pasting: the cap on `bite_size` if it is None, and the decay and floor of its error estimate.
    max_default_bite_size: PositiveCount = msgspec.field(name="max_default_bite_size")
    pasting_error_decay: Decay = msgspec.field(name="pasting_error_decay")
    min_pasting_error: Rate = msgspec.field(name="min_pasting_error")
    # Selective bagging: the minimum number of members that it keeps per chunk, the number of
    # cross-validation folds for "nice", and the smallest factor on a member's sample size.
    min_selected_members: PositiveCount = msgspec.field(name="min_selected_members")
    n_folds: PositiveCount = msgspec.field(name="n_folds")
    min_sample_factor: UnitFraction = msgspec.field(name="min_sample_factor")


DEFAULT_HYPERPARAMETERS = ChunkHyperparameters(
    vote=DEFAULT_VOTE_HYPERPARAMETERS,
    min_warmup_interval_rows=8,
    member_error_decay=0.5,
    significant_weight_fraction=0.05,
    ensemble_error_decay=0.9,
    drift_sigmas=2.0,
    archive_comparison_rows=64,
    max_fit_attempts=3,
    max_smote_candidates=256,
    min_undersampling_divisor=5,
    accuracy_exponent=4,
    default_subsample=0.5,
    max_default_bite_size=500,
    pasting_error_decay=0.75,
    min_pasting_error=0.01,
    min_selected_members=3,
    n_folds=5,
    min_sample_factor=0.1,
)
