"""Parsing of single text values: numbers, missing values, dates, labels and ids."""

import enum
import functools
import math
import re
import unicodedata
from typing import Any

from streamens.data.values import MAX_NAME_LENGTH, Label
from streamens.errors import BadRecordError, quote_value

# Missing-value markers, in lower case. Declared categories and labels have fewer than other
# values, because "NA" can be a category code, and "None" and "-" are common class names.
MISSING_CATEGORIES = frozenset(["", "?"])
MISSING_LABELS = MISSING_CATEGORIES | {"na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"}
MISSING_VALUES = MISSING_LABELS | {"none", "nil", "-", "--", ".", "nat"}
_SPREADSHEET_ERROR = re.compile(r"#(div/0|value|ref|name|num|null)[!?]")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME_OF_DAY = (
    r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:[a-z]{1,4}|[+-]\d\d:?(?:\d\d)?))?"
)
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d\d(?:\d\d)?"
    rf"|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d|\d\d?[- ]{_MONTH}[-, ]+\d\d(?:\d\d)?"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[t, ]+{_TIME_OF_DAY})?|{_TIME_OF_DAY}"
)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# Groups: sign or opening parenthesis, sign after a currency symbol, digits, and closing
# parenthesis or trailing minus sign.
_FORMATTED_NUMBER = re.compile(
    r"(\(|[-+])? ?[$€£¥]? ?(-)?(\d[\d.,' ]*(?:e[-+]?\d+)?) ?[$€£¥%]?(\)|-)?"
)
# By decimal separator: the digits, with optional thousands separators.
_DIGITS = {
    ".": re.compile(r"(?:\d+|[1-9]\d{0,2}([,' ])\d{3}(?:\1\d{3})*)(?:\.\d*)?(?:e[-+]?\d+)?"),
    ",": re.compile(r"(?:\d+|[1-9]\d{0,2}([.' ])\d{3}(?:\1\d{3})*)(?:,\d*)?(?:e[-+]?\d+)?"),
}
_THOUSANDS_SEPARATORS = {".": re.compile(r"[,' ]"), ",": re.compile(r"[.' ]")}
_CANONICAL_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(\.\d{1,17})?", re.ASCII)


class IgnoredColumnReason(enum.Enum):
    """Why a text value is not a feature: it would be a new category in every row."""

    DATE = "a date"
    ID = "an id"


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFC, without surrounding whitespace."""
    return unicodedata.normalize("NFC", text.strip())


def parse_number_candidates(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal separator for which it is a valid number."""
    normalized = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower()
    match = _FORMATTED_NUMBER.fullmatch(normalized) if len(normalized) < 100 else None
    if match is None or (match[1] == "(") != (match[4] == ")"):
        return {}
    digits = match[3].strip()
    sign = -1.0 if match[1] in ("(", "-") or match[2] or match[4] else 1.0
    return {
        separator: sign * float(_THOUSANDS_SEPARATORS[separator].sub("", digits).replace(",", "."))
        for separator, pattern in _DIGITS.items()
        if pattern.fullmatch(digits)
    }


def read_text(
    text: str, decimal: str | None, as_category: bool
) -> float | str | IgnoredColumnReason | None:
    """Parse a feature's text into a number, a category, a reason to ignore it, or None if missing.

    `decimal` is the decimal separator, which disambiguates "1,234" and "1.234".
    """
    if len(text) > MAX_NAME_LENGTH:
        return text
    return _read_cached_text(text, decimal, as_category)


@functools.lru_cache(maxsize=1 << 16)
def _read_cached_text(
    text: str, decimal: str | None, as_category: bool
) -> float | str | IgnoredColumnReason | None:
    text = normalize_text(text)
    lower = text.lower()
    if as_category:
        return None if lower in MISSING_CATEGORIES else str(canonicalize_value(text))
    if lower in MISSING_VALUES or _SPREADSHEET_ERROR.fullmatch(lower):
        return None
    if decimal == "," and "," in (candidates := parse_number_candidates(text)):
        return candidates[","]
    if "_" not in text:
        try:
            return float(text)
        except ValueError:
            pass
    if _DATE.fullmatch(lower):
        return IgnoredColumnReason.DATE
    if _UUID.fullmatch(lower):
        return IgnoredColumnReason.ID
    candidates = parse_number_candidates(text)
    if decimal is None and len(set(candidates.values())) > 1:
        raise BadRecordError(
            "ambiguous_number",
            f"{quote_value(text)} may have a decimal comma or a thousands comma; "
            'set [data] decimal to "," or "."',
        )
    return candidates.get(".", candidates.get(",", text))


def canonicalize_value(value: Any) -> Any:
    """Return the same value for 1, 1.0 and "1". Text such as "007" stays text."""
    if isinstance(value, str):
        value = normalize_text(value)
        match = _CANONICAL_NUMBER.fullmatch(value)
        if match is None:
            return value
        if not match[1] or not match[1].strip(".0"):
            return int(value.partition(".")[0])
        # "1.10" and "1.1" can be different ids, so convert only text that round-trips.
        return float(value) if repr(float(value)) == value else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e18:
        return int(value)
    return str(value) if type(value) is int and abs(value) >= 10**18 else value


def read_scalar(value: Any, role: str) -> Label | None:
    """Return a canonical label or id, or None if it is missing. `role` is "label" or "id"."""
    value = canonicalize_value(value)
    if isinstance(value, str) and len(value) <= MAX_NAME_LENGTH:
        return None if value.lower() in MISSING_LABELS else value
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, int) or (type(value) is float and math.isfinite(value)):
        return value
    raise BadRecordError(
        f"bad_{role}",
        f"{role} {quote_value(value)} is not a boolean, a finite number, "
        f"or text of up to {MAX_NAME_LENGTH} characters",
    )


def is_date_text(text: str) -> bool:
    """Return whether `text` is a date in a known format, with or without a time of day."""
    return bool(_DATE.fullmatch(text.lower())) and not re.fullmatch(_TIME_OF_DAY, text.lower())
