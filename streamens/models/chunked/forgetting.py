"""Chunk ensembles whose members continue to learn, and are weighted by their recent error."""

import copy
from typing import Any, override

import numpy as np

from streamens.data.block import slice_block
from streamens.members.combining import CombinationRule
from streamens.models.chunked.base import ChunkEnsemble, ChunkSize, Count
from streamens.models.chunked.learner import Chunk, ChunkAlgorithm, ChunkLearner
from streamens.parameters import Rate

# Keeps the weights finite on a chunk that has only one class.
MIN_SQUARED_ERROR = 1e-9


class ForgettingEnsemble(ChunkEnsemble):
    """Incremental members learn every row. Other members remain as they were fitted."""

    member: Any = "tree"
    max_models: Count = 10
    prune: Any = "weight"

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        return copy.replace(super()._create_algorithm(), updates_members=True)


class WeightedMajority(ForgettingEnsemble):
    """On each chunk's last row, wrong members lose weight, and a wrong vote adds a member.

    Kolter and Maloof, "Dynamic weighted majority", 2007.

    Parameters
    ----------
    penalty
        The factor on a member's weight after an error.
    min_weight
        The fraction of the largest weight below which a member is pruned.
    """

    name = "weighted-majority"

    chunk_size: ChunkSize = 50
    combine: CombinationRule = "weighted-majority"
    penalty: Rate = 0.5
    min_weight: Rate = 0.01

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        active, weights = learner.active_members, learner.loop.members["weight"]
        if len(active):
            weights[active[learner.find_misclassified(active)[:, -1]]] *= self.penalty
            is_correct = learner.predict_by_majority(active, chunk)[-1] == chunk.rows.y[-1]
            weights[active] /= weights[active].max() or 1.0
            if self.prune != "none":
                below_minimum = active[weights[active] < self.min_weight]
                self._pruner.prune_unless_protected(below_minimum, "weight")
            if is_correct:
                return
        rows = slice_block(chunk.rows, 0, 0) if learner.updates_members else chunk.rows
        learner.activate_member(learner.fit_candidate(chunk, [rows]), weight=1.0, error=0.0)


class AccuracyUpdated(ForgettingEnsemble):
    """Each chunk adds a member, and weights all members by their squared error on it.

    Brzezinski and Stefanowski, "Reacting to different types of concept drift: the accuracy
    updated ensemble algorithm", 2014.
    """

    name = "accuracy-updated"

    chunk_size: ChunkSize = 500

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        active, row_weights = learner.active_members, chunk.normalized_weights
        priors = np.bincount(chunk.rows.y, row_weights)
        baseline_error = (priors * (1.0 - priors) ** 2).sum() + MIN_SQUARED_ERROR
        residuals = 1.0 - learner.loop.true_class_probabilities[active].astype(np.float64)
        squared_errors = (residuals**2 * row_weights).sum(axis=1)
        learner.loop.members["weight"][active] = 1.0 / (baseline_error + squared_errors)
        member = learner.fit_candidate(chunk, [chunk.rows])
        error = learner.compute_errors(member, row_weights)
        learner.activate_member(member, 1.0 / baseline_error, error)
