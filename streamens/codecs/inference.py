"""Inference of column types and roles from a sample of a file's first rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import field

from streamens.codecs.config import DataConfig
from streamens.codecs.text_values import (
    IgnoredColumnReason,
    canonicalize_value,
    parse_number_candidates,
    read_text,
)
from streamens.data.schema import MAX_CLASSES
from streamens.errors import BadRecordError, InputError, format_nearest_match, quote_value

LABEL_NAMES = ("label", "class", "target")
LEARN_ONLY = "learn_only"
SAMPLE_ROWS, SAMPLE_CELLS = 1000, 30_000
# A mixed column is categorical if half of its cells are text, or if its text cells reach both of
# these thresholds. Fewer text cells are treated as invalid values in a numeric column.
MIN_TEXT_CELLS, MIN_TEXT_FRACTION = 20, 0.1
# A text column is an id if it has at least this many values and none is repeated.
MIN_ID_ROWS = 100
# The number of cells per column from which the decimal separator is inferred.
SEPARATOR_SAMPLE_CELLS = 200
_DATE_COLUMN_NAME = re.compile(r"(?i)(^|[\W_])(date|day|dt|when)($|[\W_])")
# Spreadsheet serial dates from 1982 to 2064, and dates written as YYYYMMDD.
_NUMERIC_DATE_RANGES = ((30_000, 60_000), (19_000_101, 21_001_231))


class TableProfile(msgspec.Struct, frozen=True):
    """The inferred column types of a file. Recordings store it.

    names : the column names, in the file's letter case
    label : the label column, if there is one
    categorical : the columns in which numbers are categories too
    numeric : the columns in which text is an error, even in the first row
    ignored : the columns that are not features, each with an `IgnoredColumnReason` value
    decimal : the decimal separator, if it could be inferred
    """

    names: list[str] = field(name="names")
    label: str | None = field(default=None, name="label")
    categorical: list[str] = field(default_factory=list, name="categorical")
    numeric: list[str] = field(default_factory=list, name="numeric")
    ignored: dict[str, str] = field(default_factory=dict, name="ignored")
    decimal: str | None = field(default=None, name="decimal")


def find_name(target_name: str, names: Iterable[str]) -> str | None:
    """Return the exact match for `target_name`, or else the first case-insensitive match."""
    matches = [name for name in names if name.casefold() == target_name.casefold()]
    return target_name if target_name in matches else next(iter(matches), None)


def find_label(data: DataConfig, names: Iterable[str]) -> str | None:
    """Return the label column among `names`: `data.label` if set, or else one of `LABEL_NAMES`."""
    names = list(names)
    candidates = [data.label] if data.label else LABEL_NAMES
    return next(filter(None, (find_name(candidate, names) for candidate in candidates)), None)


def count_sample_rows(column_count: int) -> int:
    """Return the number of rows from which feature types are inferred."""
    return max(SAMPLE_CELLS // max(column_count, 1), MIN_ID_ROWS)


def infer_profile(
    sample: Mapping[str, Sequence[Any]],
    data: DataConfig,
    file_name: str,
    default_decimal: str | None,
) -> TableProfile:
    """Infer column types from `sample`, which maps each column name to its first cells.

    `default_decimal` applies if the numbers in the sample do not determine the decimal separator.
    """
    label = find_label(data, sample)
    if label is not None and data.classes is None:
        validate_classification_target(sample[label], label, file_name)
    row_count = count_sample_rows(len(sample))
    features = {name: cells[:row_count] for name, cells in sample.items() if name != label}
    text_columns = {
        name: _select_strings(cells) for name, cells in features.items() if not _are_floats(cells)
    }
    decimal: str | None = data.decimal
    if not decimal and (default_decimal or any(map(_depends_on_decimal, text_columns.values()))):
        decimal = _infer_decimal(map(_select_strings, features.values()), default_decimal)
    profile = TableProfile(list(sample), label, decimal=decimal)
    for name, cells in features.items():
        if name in text_columns and not _are_floats(text_columns[name]):
            _classify_text_column(profile, name, text_columns[name], len(cells) - cells.count(None))
        elif _DATE_COLUMN_NAME.search(name) and _are_numeric_dates(cells):
            profile.ignored[name] = IgnoredColumnReason.DATE.value
    return profile


def find_numeric_candidates(profile: TableProfile, data: DataConfig) -> list[str]:
    """Return the columns that a reader may parse as numbers, discarding their original text.

    That excludes ids, labels and categories, in which "007" and "7" differ.
    """
    excluded = [data.id or "id", profile.label, data.time, data.weight, LEARN_ONLY, *LABEL_NAMES]
    excluded += [data.label_time, *data.categorical, *profile.categorical, *profile.ignored]
    casefolded = {name.casefold() for name in excluded if name}
    return [name for name in profile.names if name.casefold() not in casefolded]


def validate_columns(
    profile: TableProfile, data: DataConfig, needs_labels: bool, file_name: str
) -> None:
    """Raise `InputError` if the file lacks its label column or a column that `data` names."""
    column_list = ", ".join(quote_value(name, 30) for name in profile.names[:50])
    column_list += ", ..." * (len(profile.names) > 50)
    if profile.label is None and needs_labels:
        expected = quote_value(data.label) if data.label else "named label, class or target"
        raise InputError(
            f"{file_name} has no label column {expected}; choose one with --label or [data] label. "
            f"Its columns are {column_list}"
        )
    configured_names = [data.id, data.time, data.label_time, data.weight, *(data.features or ())]
    configured_names += [*data.ignore, *data.categorical]
    for name in filter(None, configured_names):
        has_nested_columns = any(other.startswith(f"{name}.") for other in profile.names)
        if find_name(name, profile.names) is None and not has_nested_columns:
            raise InputError(
                f"{file_name} has no column {quote_value(name)}; "
                f"{format_nearest_match(name, profile.names)}. Its columns are {column_list}"
            )


def validate_classification_target(cells: Sequence[Any], name: str, file_name: str) -> None:
    """Raise `InputError` if the sampled label column is continuous or has too many values."""
    values = [cell for cell in cells if isinstance(cell, (str, int, float)) and cell != ""]
    distinct = set(map(canonicalize_value, set(values))) - {""}
    non_integers = [value for value in distinct if isinstance(value, float) or "." in str(value)]
    # With 1,000 equally likely classes, 1,000 rows would contain about 630 of them.
    if len(distinct) > 0.75 * MAX_CLASSES or (
        len(non_integers) >= 100
        and all(parse_number_candidates(str(value)) for value in non_integers)
    ):
        raise InputError(
            f"{file_name}: the label column {quote_value(name)} has {len(distinct)} different "
            f"values in {len(values)} rows, so it holds measurements or ids, not classes"
        )


def _select_strings(cells: Sequence[Any]) -> list[str]:
    return [cell for cell in cells if isinstance(cell, str)]


def _are_floats(cells: Sequence[Any]) -> bool:
    """Return whether `float` accepts every non-empty cell."""
    try:
        list(map(float, filter(None, set(cells))))
    except TypeError, ValueError, OverflowError:
        return False
    return True


def _depends_on_decimal(cells: Sequence[str]) -> bool:
    """Return whether a cell has a comma, or an ambiguous point as in "(1.234)"."""
    cells_with_point = {cell for cell in cells[:SEPARATOR_SAMPLE_CELLS] if "." in cell}
    return "," in "".join(cells) or any(
        len(set(parse_number_candidates(cell.strip()).values())) > 1
        for cell in cells_with_point
        if not _are_floats([cell])
    )


def _infer_decimal(columns: Iterable[Sequence[str]], default: str | None) -> str | None:
    """Return the decimal separator of most unambiguous numbers, or `default` on a tie."""
    counts = {".": 0, ",": 0}
    for cells in columns:
        for cell in set(cells[:SEPARATOR_SAMPLE_CELLS]):
            candidates = parse_number_candidates(cell.strip())
            if len(candidates) == 1:
                counts[next(iter(candidates))] += 1
    return default if counts["."] == counts[","] else max(counts, key=counts.__getitem__)


def _classify_text_column(
    profile: TableProfile, name: str, text_cells: Sequence[str], non_null_count: int
) -> None:
    """Add the column to `profile.ignored`, `.categorical` or `.numeric`, if one applies."""
    values = []
    for cell in text_cells:
        try:
            values.append(read_text(cell, profile.decimal, False))
        except BadRecordError:
            values.append(0.0)  # An ambiguous number still counts as a number.
    value_count = non_null_count - values.count(None)
    strings = [value for value in values if isinstance(value, str)]
    for reason in IgnoredColumnReason:
        if 2 * values.count(reason) > value_count:
            profile.ignored[name] = reason.value
            return
    if 2 * len(strings) > value_count and len(set(strings)) == len(strings) >= MIN_ID_ROWS:
        profile.ignored[name] = IgnoredColumnReason.ID.value
    elif strings and len(strings) < value_count:
        numbers = {value for value in values if isinstance(value, float)}
        min_strings = min(value_count / 2, max(MIN_TEXT_CELLS, MIN_TEXT_FRACTION * value_count))
        # Many distinct numbers with few distinct strings indicate a measurement with error codes.
        is_continuous = len(numbers) >= 50 and len(set(strings)) <= 3
        is_categorical = len(strings) >= min_strings and not is_continuous
        (profile.categorical if is_categorical else profile.numeric).append(name)


def _are_numeric_dates(cells: Sequence[Any]) -> bool:
    try:
        days = [float(cell) for cell in cells if cell not in (None, "")]
    except TypeError, ValueError, OverflowError:
        return False
    return bool(days) and any(
        all(low <= day <= high for day in days) for low, high in _NUMERIC_DATE_RANGES
    )
