"""The store of the join's pending rows and labels."""

import random

import pytest

from streamens.storage import segmented_store
from streamens.storage.segmented_store import SegmentedStore
from tests.pipeline.segments import InMemorySegments


@pytest.mark.parametrize("seed", range(3))
def test_store_matches_dict_across_restores_with_bounded_segment_count(seed, monkeypatch):
    monkeypatch.setattr(segmented_store, "MAX_SEGMENT_ENTRIES", 400)
    rng, expected, store, segments = random.Random(seed), {}, SegmentedStore(), InMemorySegments()
    for step in range(400):
        for _ in range(rng.choice([1, 3, 60])):
            key = str(rng.randrange(2000))
            if rng.random() < 0.6:
                expected.pop(key, None)
                expected[key] = store.put_entry(key, step, rng.randbytes(3)).payload
            else:
                assert (store.pop_entry(key) is None) == (expected.pop(key, None) is None)
        state = store.get_state(segments.write)
        if step % 20 == 0:
            store = SegmentedStore()
            store.restore_state(state, segments.read)
        assert [(key, entry.payload) for key, entry in store.entries.items()] == list(
            expected.items()
        )
        assert len(store.get_segment_names()) <= 45


def test_removing_entries_does_not_rewrite_segments():
    store, segments = SegmentedStore(), InMemorySegments()
    for key in range(50_000):
        store.put_entry(str(key), 0, b"row")
    store.get_state(segments.write)
    initial_segment_count = len(segments)
    for key in range(10):
        store.pop_entry(str(key))
        store.get_state(segments.write)
    assert len(segments) == initial_segment_count
