"""Bytes and time per checkpoint of a synthetic 40 MB state, incremental and self-contained.

python -m benchmarks.checkpoints
"""

import argparse
import tempfile
import time

import numpy as np

from benchmarks.reporting import print_table
from streamens.storage import container
from streamens.storage.blob_chain import BlobChain
from streamens.storage.snapshot_store import SNAPSHOT_EXTENSION, SnapshotStore

ROW_COUNT, FEATURE_COUNT, CATEGORY_COUNT = 100_000, 40, 100_000
CELLS_PER_ROW = 24  # in each hashed table
CATEGORIES_PER_ROW = 8
ROWS_PER_REFIT = 500


class SyntheticModel:
    """Arrays with the update patterns of a windowed model, at uniformly random cells."""

    def __init__(self):
        self.rng, self.learned_count = np.random.default_rng(0), 0
        self.state = {
            "rows": self.generate_values(ROW_COUNT, FEATURE_COUNT),
            "bins": np.zeros((ROW_COUNT, FEATURE_COUNT), np.uint8, order="F"),
            "targets": self.generate_values(ROW_COUNT, 3),
            "tables": [self.generate_values(1 << 20) for _ in range(2)],
            "category_statistics": self.generate_values(CATEGORY_COUNT, 15),
            "trees": self.generate_values(1 << 19),
            "category_names": [f"card-{index:016}" for index in range(CATEGORY_COUNT)],
        }

    def generate_values(self, *shape):
        return self.rng.random(shape, np.float32)

    def learn_rows(self, count):
        state, start = self.state, self.learned_count
        self.learned_count += count
        slots = np.arange(start, self.learned_count) % ROW_COUNT
        state["rows"][slots] = self.generate_values(count, FEATURE_COUNT)
        state["bins"][slots] = self.rng.integers(256, size=(count, FEATURE_COUNT))
        state["targets"][slots] = self.generate_values(count, 3)
        for table in state["tables"]:
            table[self.rng.integers(len(table), size=count * CELLS_PER_ROW)] += 1
        categories = self.rng.integers(CATEGORY_COUNT, size=count * CATEGORIES_PER_ROW)
        state["category_statistics"][categories, :4] += 1
        if self.learned_count // ROWS_PER_REFIT > start // ROWS_PER_REFIT:
            state["trees"] += 1


def measure_commits(rows_per_commit, commit_count, is_incremental, store):
    """Return the table cells for commits that alternate between two chains, as the service's do."""
    model, chains = SyntheticModel(), [BlobChain(), BlobChain()]
    file_sizes, retained_files, samples = {}, [], []

    def create_file(data, extension=container.BLOB_EXTENSION):
        name = store.create_file(sequence, extension, data)
        file_sizes[name] = len(data)
        return name

    for sequence in range(len(chains) + commit_count):
        model.learn_rows(rows_per_commit)
        chain, previous_bytes = chains[sequence % 2], sum(file_sizes.values())
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        if is_incremental:
            data = container.encode_incrementally(model.state, chain, create_file).data
        else:
            data = container.encode(model.state)
        name = create_file(data, SNAPSHOT_EXTENSION)
        durations = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        retained_files = [{name, *chain.get_blob_names()}, *retained_files[:2]]
        store.delete_files(set(store.list_files()).difference(*retained_files))
        written_bytes = sum(file_sizes.values()) - previous_bytes
        samples.append((written_bytes, *durations, sum(map(file_sizes.get, store.list_files()))))
    written_bytes, seconds, cpu_seconds, disk_bytes = np.array(samples[len(chains) :]).T
    start_cpu_time = time.process_time()
    store.read_state(name)
    read_seconds = time.process_time() - start_cpu_time
    return [
        f"{written_bytes.mean() / 1e6:.2f}",
        f"{np.median(seconds) * 1e3:.0f}",
        f"{cpu_seconds.mean() * 1e3:.0f}",
        f"{cpu_seconds.max() * 1e3:.0f}",
        f"{disk_bytes.max() / 1e6:.0f}",
        f"{read_seconds * 1e3:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--commits", type=int, default=200, help="per row rate")
    commit_count, rows = parser.parse_args().commits, []
    for rows_per_commit, is_incremental in [
        *((count, True) for count in (1, 100, 1000, 50_000)),
        (1000, False),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            store = SnapshotStore(directory, "all", {})
            cells = measure_commits(rows_per_commit, commit_count, is_incremental, store)
        rows.append([f"{rows_per_commit:,}" if is_incremental else "self-contained", *cells])
    header = ["mean MB", "median ms", "mean CPU ms", "max CPU ms", "max MB on disk", "load CPU ms"]
    print_table(["rows per commit", *header], rows)


if __name__ == "__main__":
    main()
