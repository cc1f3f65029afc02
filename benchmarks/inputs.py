"""The inputs of the speed benchmarks. Each is a CSV file whose last column is the label."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

from benchmarks.streams import generate_linear_drift

MILLION = 1_000_000
FRAME_ROWS = 100_000


class Dataset(NamedTuple):
    name: str
    path: Path
    is_public: bool

    def iter_frames(self):
        """Yield (X, y) pairs of at most `FRAME_ROWS` rows."""
        with pd.read_csv(self.path, chunksize=FRAME_ROWS) as chunks:
            for chunk in chunks:
                yield chunk.iloc[:, :-1].copy(), chunk.iloc[:, -1]

    def read_first_frame(self):
        return next(self.iter_frames())


def write_csv(path, frames):
    with path.open("wb") as file:
        for index, (X, y) in enumerate(frames):
            table = pyarrow.Table.from_pandas(X.copy().assign(label=y))
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=index == 0))
    return path


def generate_million_row_frames(frame_count):
    return (generate_linear_drift(MILLION, seed=seed) for seed in range(frame_count))


def generate_high_cardinality_frame():
    """Return (X, y) with a categorical feature of 5,000 values, half of which imply class 2."""
    X, y = generate_linear_drift(50_000, 4)
    shops = np.random.default_rng(0).integers(5000, size=len(y))
    return X.assign(shop=[f"s{shop}" for shop in shops]), y.where(shops % 2 == 0, 2)


INPUT_GENERATORS = {
    "100 rows": lambda: [generate_linear_drift(100)],
    "10 million rows": lambda: generate_million_row_frames(10),
    "100 classes": lambda: [generate_linear_drift(30_000, class_count=100)],
    "5,000 categories": lambda: [generate_high_cardinality_frame()],
    "1,000 features": lambda: [generate_linear_drift(5000, 1000)],
}


def collect_inputs(public_directory, output_directory, selected_names=None):
    """Return the public inputs, then the generated ones, after writing those to CSV files."""
    paths = sorted(Path(public_directory).glob("*.csv"))
    if not paths:
        raise SystemExit(f"{public_directory} contains no CSV file")
    inputs = [
        Dataset(path.stem, path, True)
        for path in paths
        if not selected_names or path.stem in selected_names
    ]
    for name, generate_frames in INPUT_GENERATORS.items():
        if not selected_names or name in selected_names:
            inputs.append(
                Dataset(name, write_csv(output_directory / f"{name}.csv", generate_frames()), False)
            )
    return inputs
