"""The dictionary of the categories of all categorical features."""

import hashlib
import heapq
import math
import zlib
from array import array
from collections.abc import Iterable

import numpy as np

from streamens.data.usage import copy_to_array, view_as_numpy
from streamens.jit.arrays import BoolArray
from streamens.storage.state import State

MAX_CATEGORIES_PER_FEATURE = 1 << 17
MAX_CATEGORIES = 1 << 18
MAX_CATEGORY_LENGTH = 100
# A full dictionary evicts this fraction at once, since each eviction interrupts a batch.
EVICTED_FRACTION = 1 / 16
OVERFLOW_BUCKET_COUNT = 256
NO_COLUMN = -1


class CategoryDictionary:
    """Codes are unique across features. The code of an evicted category is reused.

    Attributes
    ----------
    codes : by column, then by category
    names : by code. A free code has an empty name.
    last_rows : by code, the number of the last learned row that had the category
    """

    def __init__(self) -> None:
        self.codes: dict[int, dict[str, int]] = {}
        self.names: list[str] = []
        self.last_rows = array("q")
        self._columns = array("q")  # by code; `NO_COLUMN` for a free code
        self._free_codes: list[int] = []  # a heap
        self._evicted_codes: list[int] = []
        # A stored model may have columns that predict an unknown category as a hash bucket.
        self._bucketed_columns: set[int] = set()

    def find_code(self, column: int, text: str) -> int | None:
        """Return the category's own code, or None if it has none."""
        return self.codes[column].get(text if len(text) <= MAX_CATEGORY_LENGTH else _get_key(text))

    def encode_category(self, column: int, text: str) -> float:
        """Return the value of the category in a block, which is NaN if it is unknown."""
        code = self.find_code(column, text)
        return self.encode_unknown_category(column, text) if code is None else code

    def encode_unknown_category(self, column: int, text: str) -> float:
        if column not in self._bucketed_columns:
            return math.nan
        bucket = zlib.crc32(_get_key(text).encode(errors="replace")) % OVERFLOW_BUCKET_COUNT
        return self.codes[column].get(f"(other {bucket})", math.nan)

    def record_category(self, column: int, text: str, row_number: int) -> int:
        """Record that a learned row has a known category, and return its code."""
        code = self.codes[column][text if len(text) <= MAX_CATEGORY_LENGTH else _get_key(text)]
        self.last_rows[code] = row_number
        return code

    def has_capacity(self, count: int, columns: Iterable[int | None]) -> bool:
        """Return whether one category fits in each of `count` columns. None is a new column."""
        for column in columns:
            if column is not None and len(self.codes[column]) >= MAX_CATEGORIES_PER_FEATURE:
                return False
        return count <= self._count_free_codes()

    def _count_free_codes(self) -> int:
        return len(self._free_codes) + max(MAX_CATEGORIES - len(self.names), 0)

    def add_category(self, column: int, text: str, row_number: int) -> int:
        """Return a code for a new category. The categories of row `row_number` are not evicted."""
        if len(self.codes[column]) >= MAX_CATEGORIES_PER_FEATURE:
            self._evict_stalest(view_as_numpy(self._columns) == column, row_number)
        elif not self._count_free_codes():
            self._evict_stalest(np.ones(len(self.names), np.bool_), row_number)
        key = _get_key(text)
        if self._free_codes:
            code = heapq.heappop(self._free_codes)
            self.names[code], self._columns[code], self.last_rows[code] = key, column, row_number
        else:
            code = len(self.names)
            self.names.append(key)
            self._columns.append(column)
            self.last_rows.append(row_number)
        self.codes[column][key] = code
        return code

    def clear_column(self, column: int) -> None:
        """Evict all categories of `column`, whose index passes to another feature."""
        self._evict_codes(list(self.codes[column].values()))
        self._bucketed_columns.discard(column)

    def pop_evicted_codes(self) -> list[int]:
        """Return the codes that were evicted since the previous call."""
        codes, self._evicted_codes = self._evicted_codes, []
        return codes

    def _evict_stalest(self, is_candidate: BoolArray, row_number: int) -> None:
        last_rows = view_as_numpy(self.last_rows)
        count = math.ceil(np.count_nonzero(is_candidate) * EVICTED_FRACTION)
        codes = np.flatnonzero(is_candidate & (last_rows < row_number))
        self._evict_codes(codes[last_rows[codes].argsort(kind="stable")[:count]].tolist())

    def _evict_codes(self, codes: list[int]) -> None:
        for code in codes:
            del self.codes[self._columns[code]][self.names[code]]
            self.names[code], self._columns[code], self.last_rows[code] = "", NO_COLUMN, 0
            heapq.heappush(self._free_codes, code)
        self._evicted_codes += codes

    def get_state(self) -> State:
        return {
            "names": self.names,
            "columns": np.array(self._columns),
            "last_rows": np.array(self.last_rows),
            "bucketed_columns": sorted(self._bucketed_columns),
        }

    def restore_state(self, state: State) -> None:
        """Load `state`. `codes` must have an empty entry for each categorical column."""
        self.names.extend(state["names"])
        self._columns = copy_to_array(state["columns"])
        self.last_rows = copy_to_array(state["last_rows"])
        self._bucketed_columns = set(state["bucketed_columns"])
        for code, (column, name) in enumerate(zip(self._columns, self.names, strict=True)):
            if column == NO_COLUMN:
                self._free_codes.append(code)
            else:
                self.codes[column][name] = code


def _get_key(text: str) -> str:
    """Return `text`, or its hash if it is longer than `MAX_CATEGORY_LENGTH`."""
    if len(text) <= MAX_CATEGORY_LENGTH:
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
