"""Snapshots whose large values are stored in a chain of blobs."""

import copy
import itertools

import numpy as np
import pytest

from streamens.errors import DamagedSnapshotError
from streamens.storage import container, large_values
from streamens.storage.blob_chain import MAX_CHAIN_LENGTH, MAX_SIZE_RATIO, BlobChain

DTYPES = ["u1", "?", "<f4", ">i2", "<f8", "<U3", [("left", "<i4"), ("value", "u1", (3,))]]


class MemoryDirectory(dict):
    """File contents by name."""

    def __init__(self):
        self._numbers = itertools.count()

    def write_blob(self, data):
        name = f"{next(self._numbers)}.blob"
        self[name] = data
        return name

    def write_state(self, state, chain):
        return container.encode_incrementally(state, chain, self.write_blob)

    def read_state(self, snapshot):
        return container.decode(snapshot.data, "snapshot", self.__getitem__)

    def count_bytes(self):
        return sum(map(len, self.values()))


def assert_same_state(actual, expected):
    """Compare bit for bit, with the self-contained encoding as the reference."""
    actual = {key: value for key, value in actual.items() if key != "blobs"}
    expected = container.decode(container.encode(expected), "expected")
    assert container.encode(actual) == container.encode(expected)


def generate_array(rng):
    dtype = np.dtype(DTYPES[rng.integers(len(DTYPES))])
    shape = (int(rng.choice([0, 10, rng.integers(3000)])), int(rng.integers(1, 8)))
    data = rng.integers(2, size=np.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return data.view(dtype).reshape(shape).copy(order=rng.choice(["C", "F"]))


def modify_state(state, rng):
    arrays, names = state["arrays"], state["schema"]["names"]
    index = rng.integers(len(arrays))
    array = arrays[index]
    match rng.integers(14):
        case 0:
            arrays[index] = generate_array(rng)
        case 1:
            arrays[index] = array[: rng.integers(len(array) + 1)]
        case 2:
            arrays[index] = np.concatenate([array, np.zeros_like(array[: rng.integers(200)])])
        case 3:
            arrays[index] = array[::-1]
        case 4 if len(arrays) > 3:
            del arrays[index]
        case 5 if len(arrays) < 8:
            arrays.insert(index, generate_array(rng))
        case 6:
            names += [f"név-{number}" for number in rng.integers(10**6, size=rng.integers(300))]
        case 7 if names:
            del names[rng.integers(len(names))]
        case _ if len(array):
            targets, sources = rng.integers(len(array), size=(2, rng.integers(20)))
            array[targets] = array[sources]


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_and_restarts_round_trip_within_limits(seed, monkeypatch):
    monkeypatch.setattr(large_values, "MIN_TOTAL_BYTES", 20_000)
    monkeypatch.setattr(large_values, "LIST_ITEMS_PER_BUFFER", 300)
    rng, directory, chain = np.random.default_rng(seed), MemoryDirectory(), BlobChain()
    state = {"arrays": [generate_array(rng) for _ in range(5)], "schema": {"names": []}}
    for _ in range(120):
        for _ in range(rng.integers(3)):
            modify_state(state, rng)
        original = container.encode(state)
        snapshot = directory.write_state(state, chain)
        assert container.encode(state) == original
        for name in directory.keys() - chain.get_blob_names():
            del directory[name]
        assert_same_state(directory.read_state(snapshot), state)
        assert_same_state(snapshot.decode("snapshot"), state)
        assert len(directory) <= MAX_CHAIN_LENGTH
        assert directory.count_bytes() < MAX_SIZE_RATIO * len(original) + 1500 * len(directory)
        if rng.random() < 0.5:
            del snapshot  # Without a reference to it, the chain updates its buffers in place.
        elif rng.random() < 0.2:
            chain = container.read_blob_chain(snapshot.data, "snapshot", directory.__getitem__)


@pytest.mark.parametrize(
    "value",
    [
        np.full(3001, np.nan, np.float32),
        np.arange(9000.0).reshape(10, 30, 30).transpose(1, 0, 2),
        np.arange(9001, dtype=np.uint8)[1:],
        np.array("x" * 5000),
        "\ud800" * 5000,
        [float("nan"), -0.0, None, (1, 2)] * 500,
        {index: np.arange(index) for index in range(600)},
        [np.arange(index) for index in range(600)],
    ],
    ids=["nan", "transposed", "unaligned", "scalar", "text", "json", "int-keys", "array-list"],
)
def test_unusual_value_round_trips(value):
    state, directory = {"table": np.zeros(1 << 18), "values": (value,)}, MemoryDirectory()
    assert_same_state(directory.read_state(directory.write_state(state, BlobChain())), state)


def test_small_state_is_self_contained():
    state, directory = {"table": np.zeros(100_000)}, MemoryDirectory()
    assert directory.write_state(state, BlobChain()).data == container.encode(state)
    assert not directory


def test_unchanged_state_writes_no_blob():
    state, directory, chain = {"table": np.full(1 << 18, np.nan)}, MemoryDirectory(), BlobChain()
    snapshots = [directory.write_state(state, chain) for _ in range(3)]
    assert len(directory) == 1
    assert len(snapshots[-1].data) < 1000


def test_written_bytes_are_proportional_to_changes():
    rng, directory, chain = np.random.default_rng(0), MemoryDirectory(), BlobChain()
    rows, bins = np.zeros((20_000, 20), np.float32), np.zeros((20_000, 20), np.uint8, order="F")
    table, names = np.zeros(1 << 19, np.float32), [f"name-{index}" for index in range(10_000)]
    state = {"rows": rows, "bins": bins, "table": table, "names": names}
    directory.write_state(state, chain)
    base_bytes, snapshot_bytes = directory.count_bytes(), 0
    for start in range(0, 5000, 50):
        rows[start : start + 50], bins[start : start + 50] = 1, 1
        table[rng.integers(len(table), size=500)] += 1
        names.append(f"new-{start}")
        snapshot_bytes += len(directory.write_state(state, chain).data)
    changed_bytes = 100 * (50 * 100 + 500 * 4)
    assert directory.count_bytes() - base_bytes + snapshot_bytes < 6 * changed_bytes


def test_replaced_list_item_does_not_rewrite_the_rest_of_the_list():
    state = {"names": [f"category-{index}" for index in range(100_000)]}
    directory, chain = MemoryDirectory(), BlobChain()
    directory.write_state(state, chain)
    base_bytes = directory.count_bytes()
    state["names"][0] = "a name of another length"
    snapshot = directory.write_state(state, chain)
    assert directory.count_bytes() - base_bytes + len(snapshot.data) < base_bytes / 40
    assert_same_state(directory.read_state(snapshot), state)


def test_snapshot_in_memory_is_isolated_from_later_writes_and_decoded_copies():
    state, directory, chain = {"table": np.zeros(1 << 18)}, MemoryDirectory(), BlobChain()
    history = []
    for index in range(4):
        state["table"][index] = 1
        history.append((directory.write_state(state, chain), copy.deepcopy(state)))
    for snapshot, expected in history:
        snapshot.decode("snapshot")["table"][:] = 2
        assert_same_state(snapshot.decode("snapshot"), expected)


@pytest.mark.parametrize(
    ("blob_names", "message"),
    [(["../0.blob"], "not the name of a blob"), ([], "its blobs lack 262144 words")],
)
def test_invalid_blob_list_is_rejected(blob_names, message):
    directory = MemoryDirectory()
    remainder, descriptors, _ = large_values.extract_large_values({"table": np.zeros(1 << 18)})
    data = container.encode(remainder | {"blobs": blob_names, "large_values": descriptors})
    with pytest.raises(DamagedSnapshotError, match=message):
        container.decode(data, "snapshot", directory.__getitem__)
