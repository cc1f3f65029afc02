"""`n_jobs` does not change any result."""

import threading

import numpy as np
import pytest
from river import tree

import streamens
from streamens.data.block import Block
from streamens.members.pool import Shape
from streamens.members.registry import MEMBERS
from streamens.models.online.parallel import ParallelRunner
from tests.streams import generate_evolving_stream, serialize_model


@pytest.fixture
def used_threads(monkeypatch):
    """The threads on which a `ParallelRunner` has run members."""
    threads, run_task = set(), ParallelRunner._run_task

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        run_task(*arguments)

    monkeypatch.setattr(ParallelRunner, "_run_task", record_thread)
    return threads


@pytest.mark.parametrize("name", ["forest", "random-patches", "adwin-bagging"])
@pytest.mark.parametrize("n_jobs", [2, 3])
def test_results_are_bit_identical_for_any_thread_count(name, n_jobs, used_threads):
    rows, labels, weights = generate_evolving_stream(2500)
    labels[1500:] = [f"new {label}" for label in labels[1500:]]
    serial_model, parallel_model = (
        streamens.make(name, seed=1, n_models=25, drift_delta=0.5, n_jobs=count)
        for count in (1, n_jobs)
    )
    for row_range in map(slice, [0, 700, 703, 1280], [700, 703, 1280, None], strict=True):
        batch = rows[row_range], labels[row_range], weights[row_range]
        assert (
            parallel_model.predict_learn_many(*batch).tolist()
            == serial_model.predict_learn_many(*batch).tolist()
        )
        assert (
            parallel_model.predict_proba_many(rows) == serial_model.predict_proba_many(rows)
        ).all()
    assert serial_model.n_pruned > 10
    assert serialize_model(
        parallel_model.clone({"n_jobs": 1}, include_attributes=True)
    ) == serialize_model(serial_model)
    assert [thread for thread in used_threads if thread.is_alive()] == [threading.current_thread()]
    assert len(used_threads) >= n_jobs


@pytest.mark.parametrize(
    ("name", "member"), [("online-boosting", "tree"), ("forest", tree.HoeffdingTreeClassifier())]
)
def test_boosting_and_river_members_use_one_thread(name, member, used_threads):
    model = streamens.make(name, seed=1, n_models=16, member=member, n_jobs=-1)
    model.learn_many(*generate_evolving_stream(200)[:2])
    assert model.n_learned == 200
    assert not used_threads


@pytest.mark.parametrize(
    "member_class", [member_class for member_class in MEMBERS.values() if member_class.incremental]
)
def test_per_thread_pools_have_common_segment_data_and_private_scratch(member_class):
    rng, shape = np.random.default_rng(0), Shape(2, 3, 2, 0, 256)
    X, member = rng.random((100, 3)), member_class()
    rows = Block(X, np.zeros(3, bool), 1 * (X[:, 0] > 0.5), np.ones(100), None, np.empty((100, 2)))

    def collect_votes(interleaved):
        pool = member.allocate_pool(shape, None, 0)
        pool.feature_mask[:] = [[True, True, False], [False, True, True]]
        pools = [
            member.copy_for_thread(pool, shape, None) if interleaved else pool for _ in range(2)
        ]
        out = np.zeros((2, 100, 2), np.float32)
        pool.prepare_segment(rows, 0)
        for row in range(100):
            for group in [(0, 1)] if interleaved else [(0,), (1,)]:
                for slot in group:
                    pools[slot].predict_row(slot, rows, row, out[slot, row])
                for slot in group:
                    pools[slot].learn_row(slot, rows, row, 1.0, row, row)
        return out

    assert collect_votes(interleaved=True).tolist() == collect_votes(interleaved=False).tolist()
