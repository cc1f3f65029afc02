"""Small streams with the expected result of their join, for files and for Kafka."""

from typing import NamedTuple

START_TIME = 1_700_000_000


class LabelCase(NamedTuple):
    """`learned` has the first feature and the label of each learned row, in order."""

    records: list[dict]
    predicted_count: int
    counts: dict[str, int]
    learned: list[tuple]
    features: list[str]
    tables: dict = {}  # noqa: RUF012
    rejected_count: int = 0


def _create_future_time_case():
    rows = [{"id": n, "t": START_TIME + 10 * n, "x": n} for n in range(100)]
    rows.append({"id": 999, "t": START_TIME + 9 * 3600, "x": 0})
    labels = [{"id": n, "t": START_TIME + 1000 + n, "label": "fraud"} for n in range(10)]
    later_rows = [{"id": 1000 + n, "t": START_TIME + 1100 + 10 * n, "x": n} for n in range(1000)]
    learned = [(n, "fraud" if n < 10 else "honest") for n in range(100)]
    learned += [(n, "honest") for n in range(638)]
    labels_table = {"wait": "1h", "default": "honest", "learn_early": False}
    tables = {"data": {"time": "t"}, "labels": labels_table}
    counts = {"joined": 10, "defaulted": 728}
    return LabelCase([*rows, *labels, *later_rows], 1101, counts, learned, ["x"], tables)


LABEL_CASES = {
    "label_with_timestamp": LabelCase(
        [{"id": 1, "x": 1, "ts": 100}, {"id": 1, "label": "a", "ts": 160}],
        1,
        {"joined": 1},
        [(100, "a")],
        ["ts", "x"],
    ),
    "label_before_row": LabelCase(
        [{"id": 0, "x": 0}, {"id": 1, "label": "a", "source": "review"}, {"id": 1, "x": 1}],
        2,
        {"joined": 1},
        [(1, "a")],
        ["x"],
    ),
    "label_repeated": LabelCase(
        [{"id": 1, "x": 1}, *[{"id": 1, "label": "a", "note": "dispute"}] * 2],
        1,
        {"joined": 1, "duplicate_labels": 1},
        [(1, "a")],
        ["x"],
    ),
    "label_partial_amount": LabelCase(
        [{"id": 1, "amount": 10, "channel": "web"}, {"id": 1, "label": "fraud", "amount": 4.5}],
        1,
        {"joined": 1},
        [(10, "fraud")],
        ["amount", "channel"],
    ),
    "labelled_row_repeated": LabelCase(
        [{"id": 1, "x": 1, "label": "a"}] * 2, 2, {"duplicate_rows": 1}, [(1, "a")], ["x"]
    ),
    "labelled_rows_with_one_id": LabelCase(
        [{"id": 1, "x": x, "label": "a"} for x in (1, 2)], 2, {}, [(1, "a"), (2, "a")], ["x"]
    ),
    "rejected_row_replaces_valid": LabelCase(
        [
            {"id": 0, "x": 1, "label": "a"},
            {"id": 1, "x": 2},
            {"id": 1, "x": "oops"},
            {"id": 1, "label": "b"},
        ],
        2,
        {"joined": 1},
        [(1, "a"), (2, "b")],
        ["x"],
        rejected_count=1,
    ),
    "missing_id_collision": LabelCase(
        [
            {"id": 0, "amount": 10, "label": "accept"},
            {"id": 1, "amount": 900, "label": "review"},
            {"channel": "web"},
            {"id": 2, "amount": 950, "label": "review"},
        ],
        4,
        {},
        [(10, "accept"), (900, "review"), (950, "review")],
        ["amount"],
    ),
    "future_time": _create_future_time_case(),
}
