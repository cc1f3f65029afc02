"""Streams that need no file: river's generators and data sets, and two built-in generators."""

import bisect
import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from streamens.errors import ConfigError, quote_value
from streamens.parameters import format_suggestion
from streamens.settings import ConfigSection, Names

type Record = dict[str, Any]
type RiverStream = Iterable[tuple[dict[Any, Any], Any]]  # (features, label) pairs

MAX_CONSECUTIVE_SKIPPED_ROWS = 100_000
FRAUD_START_TIMESTAMP = 1_700_000_000


class Phase(ConfigSection):
    """A segment of a stream that comes from one generator.

    blend : over this many rows, the probability of drawing from the previous phase falls to 0
    classes : keep only the rows of these classes
    missing : features to set to null
    noise : the fraction of labels that are replaced by another class
    """

    generator: str
    rows: Annotated[int, Field(ge=1)]
    parameters: dict[str, Any] = Field(default_factory=dict)
    blend: Annotated[int, Field(ge=0)] = 0
    classes: list[Any] | None = None
    missing: Names = Field(default_factory=list)
    noise: Annotated[float, Field(ge=0, le=1)] = 0.0


def generate_phases(phases: Sequence[Phase], seed: int) -> Iterator[Record]:
    """Yield the records of each phase in order. A phase ends early if its generator does."""
    rng = random.Random(seed)
    previous_records: Iterator[Record] | None = None
    for phase_index, phase in enumerate(phases):
        records = _generate_phase(phase, 1000 * seed + phase_index)
        for row in range(phase.rows):
            if previous_records and row < phase.blend and rng.random() > row / phase.blend:
                record = next(previous_records, None)
            else:
                record = next(records, None)
            if record is None:
                break
            yield record
        previous_records = records


def read_river_dataset(name: str) -> Iterator[Record]:
    """Return the records of `river.datasets.<name>`."""
    from river import datasets

    if name not in datasets.__all__ or not isinstance(getattr(datasets, name), type):
        suggestion = format_suggestion(name, datasets.__all__)
        raise ConfigError(f"river has no data set {quote_value(name)}; {suggestion}")
    return _convert_river_stream(getattr(datasets, name)())


def generate_checkerboard(
    seed: int, squares: int = 4, rows_per_turn: int = 100_000
) -> Iterator[Record]:
    """Yield points of the unit square, labelled by a checkerboard that rotates about the origin.

    This is the rotating checkerboard of Elwell and Polikar (2011).
    """
    rng = random.Random(seed)
    for row in itertools.count():
        x, y, angle = rng.random(), rng.random(), 2 * math.pi * row / rows_per_turn
        rotated_x = x * math.cos(angle) - y * math.sin(angle)
        rotated_y = x * math.sin(angle) + y * math.cos(angle)
        label = (math.floor(rotated_x * squares) + math.floor(rotated_y * squares)) % 2
        yield {"x": x, "y": y, "label": label}


def generate_fraud(
    seed: int, rate: float = 0.01, seconds_apart: float = 60.0, report_within: float = 86_400.0
) -> Iterator[Record]:
    """Yield unlabelled payments, of which the fraction `rate` is fraud.

    Only frauds get a label, as a separate record up to `report_within` seconds later.
    """
    rng = random.Random(seed)
    pending_labels: list[tuple[float, int]] = []  # (label time, payment id), sorted
    for payment_id in itertools.count():
        payment_time = FRAUD_START_TIMESTAMP + payment_id * seconds_apart
        while pending_labels and pending_labels[0][0] <= payment_time:
            label_time, fraud_id = pending_labels.pop(0)
            yield {"id": fraud_id, "time": label_time, "label": "fraud"}
        is_fraud = rng.random() < rate
        channel_weights = [1, 6, 3] if is_fraud else [6, 3, 1]
        yield {
            "id": payment_id,
            "time": payment_time,
            "amount": round(rng.lognormvariate(5.0 if is_fraud else 3.5, 0.8), 2),
            "distance": round(rng.lognormvariate(4.5 if is_fraud else 2.0, 1.0), 1),
            "channel": rng.choices(["shop", "web", "phone"], channel_weights)[0],
        }
        if is_fraud:
            label_time = payment_time + rng.uniform(0.1, 1) * report_within
            bisect.insort(pending_labels, (label_time, payment_id))


# Their parameter names are the keys of a phase's `parameters`, so they are public.
_BUILTIN_GENERATORS: dict[str, Callable[..., Iterator[Record]]] = {
    "checkerboard": generate_checkerboard,
    "fraud": generate_fraud,
}


def _generate_phase(phase: Phase, seed: int) -> Iterator[Record]:
    try:
        if phase.generator in _BUILTIN_GENERATORS:
            records = _BUILTIN_GENERATORS[phase.generator](seed, **phase.parameters)
        else:
            records = _convert_river_stream(_create_river_generator(phase, seed))
        yield from _apply_phase_transforms(records, phase, random.Random(seed))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"generator {quote_value(phase.generator)}: {error}") from None


def _create_river_generator(phase: Phase, seed: int) -> RiverStream:
    from river.datasets import synth

    if phase.generator not in synth.__all__:
        suggestion = format_suggestion(phase.generator, [*_BUILTIN_GENERATORS, *synth.__all__])
        raise ValueError(f"no such generator; {suggestion}")
    generator_class = getattr(synth, phase.generator)
    # `seed_model` determines the concept, so it must be the same in every phase.
    seeds = {"seed": seed, "seed_sample": seed, "seed_model": 1}
    parameter_names = inspect.signature(generator_class).parameters
    seeds = {name: value for name, value in seeds.items() if name in parameter_names}
    stream: RiverStream = generator_class(**seeds | phase.parameters)
    return stream


def _convert_river_stream(stream: RiverStream) -> Iterator[Record]:
    for features, label in stream:
        record = {
            f"x{name}" if isinstance(name, int) else name: _unwrap_numpy_scalar(value)
            for name, value in features.items()
        }
        yield record | {"label": _unwrap_numpy_scalar(label)}


def _unwrap_numpy_scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _apply_phase_transforms(
    records: Iterator[Record], phase: Phase, rng: random.Random
) -> Iterator[Record]:
    """Apply `phase.classes`, `phase.noise` and `phase.missing`, in that order."""
    seen_labels: dict[Any, None] = {}  # an ordered set, which keeps `rng.choice` reproducible
    skipped_count = 0
    for record in records:
        if phase.classes is not None and record.get("label") not in phase.classes:
            skipped_count += 1
            if skipped_count > MAX_CONSECUTIVE_SKIPPED_ROWS:
                raise ValueError(
                    f"none of {MAX_CONSECUTIVE_SKIPPED_ROWS:,} consecutive rows has a label in "
                    f"classes = {quote_value(phase.classes)}"
                )
            continue
        skipped_count = 0
        if phase.noise and "label" in record:
            seen_labels[record["label"]] = None
            other_labels = [label for label in seen_labels if label != record["label"]]
            if other_labels and rng.random() < phase.noise:
                record["label"] = rng.choice(other_labels)
        yield record | dict.fromkeys(phase.missing)
