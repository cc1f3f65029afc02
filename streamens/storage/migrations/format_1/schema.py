"""The migration of a model's schema from format 1, which has no usage and no eviction."""

import numpy as np

from streamens.storage.state import State

# At either limit, format 1 hashed a feature's new categories to buckets.
_MAX_CATEGORIES_PER_FEATURE = 20_000
_MAX_CATEGORIES = 100_000


def migrate_schema(schema: State, row_count: int) -> State:
    """Treat each entry as if all `row_count` learned rows had it."""

    def create_usage(entry_count: int) -> State:
        return {key: np.full(entry_count, row_count, np.int64) for key in ("last_rows", "counts")}

    names = schema["category_names"]
    columns = np.empty(len(names), np.int64)
    for column, codes in schema["categories"]:
        columns[codes] = column
    return {
        "row_count": row_count,
        "features": schema["features"],
        "feature_usage": create_usage(len(schema["features"])),
        "categorical_columns": [column for column, _ in schema["categories"]],
        "categories": {
            "names": names,
            "columns": columns,
            "last_rows": create_usage(len(names))["last_rows"],
            "bucketed_columns": [
                column
                for column, codes in schema["categories"]
                if len(codes) >= _MAX_CATEGORIES_PER_FEATURE or len(names) >= _MAX_CATEGORIES
            ],
        },
        "classes": schema["classes"],
        "class_usage": create_usage(len(schema["classes"])),
        "expired_classes": [],
    }
