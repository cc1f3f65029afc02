"""Selection of the label column. `find_label` defines which names qualify, and their priority."""

from collections.abc import Iterable, Mapping

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import LABEL_NAMES, TableProfile, find_label
from streamens.errors import BadRecordError
from streamens.pipeline.decoding.fields import (
    Cells,
    RowErrors,
    pop_column_ignoring_case,
    reject_non_null_rows,
)
from streamens.pipeline.decoding.input_schema import InputSchema


def select_label_column(
    data: DataConfig, profile: TableProfile | None, field_names: Iterable[str]
) -> str | None:
    """Return the label column of the file, or else the label among one record's fields."""
    return (profile and profile.label) or find_label(data, field_names)


def is_default_label_name(name: str) -> bool:
    """Return whether a column of this name is recognized as the label without configuration."""
    return name.casefold() in LABEL_NAMES


def pop_inferred_label_column(
    columns: dict[str, Cells],
    data: DataConfig,
    profile: TableProfile | None,
    schema: InputSchema,
    row_errors: RowErrors,
) -> Cells | None:
    """Remove and return the label column, for a config without `data.label`.

    A file's profile names the column. For messages, the first record with a default label name
    fixes `schema.label_column`, and records that use another default name are rejected.
    """
    is_named_by_profile = profile is not None and profile.label is not None
    if is_named_by_profile or schema.label_column is None:
        candidates = () if is_named_by_profile else _find_first_candidates(columns)
        name = select_label_column(data, profile, candidates)
        if name is None:
            return None
        schema.label_column = name.casefold()
    if not is_named_by_profile:
        # A name of lower priority than the label's is an ordinary feature.
        for other_name in LABEL_NAMES:
            if other_name == schema.label_column:
                break
            error = BadRecordError(
                "ambiguous_label",
                f"both {schema.label_column!r} and {other_name!r} may be the label; "
                "set [data] label",
            )
            other_cells = pop_column_ignoring_case(columns, other_name) or ()
            reject_non_null_rows(other_cells, error, row_errors)
    return pop_column_ignoring_case(columns, schema.label_column)


def _find_first_candidates(columns: Mapping[str, Cells]) -> list[str]:
    """Return the default label names that are set in the first record that sets any."""
    names = list(filter(is_default_label_name, columns))
    for cells in zip(*(columns[name] for name in names), strict=True):
        if present := [name for name, cell in zip(names, cells, strict=True) if cell is not None]:
            return present
    return []
