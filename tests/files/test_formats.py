"""File format variants: each gives the reference file's predictions, or a specific error."""

import datetime
import gzip
import re
from compression import zstd

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamens.connector_api import MAX_MESSAGE_BYTES, MISSING_VALUES
from streamens_connectors.files import arrow_csv
from tests.events import as_csv, as_json_lines, generate_events
from tests.processes import read_json_lines, run_command

ROWS = [
    row
    | {
        "a": round(row["a"] * 2000, 1),
        "b": round(row["b"] * 2000, 2),
        "day": f"2024-01-{row['id'] % 28 + 1:02}",
    }
    for row in generate_events(300)
]
REFERENCE_CSV = as_csv(ROWS)
HEADER, BODY = REFERENCE_CSV.split("\n", 1)


def convert_to_semicolons(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";"))


def reformat_dates(date_format):
    return re.sub(
        r"2024-01-\d\d",
        lambda day: f"{datetime.date.fromisoformat(day[0]):{date_format}}",
        REFERENCE_CSV,
    )


def encode_parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, row_group_size=70)
    return sink.getvalue().to_pybytes()


ARFF_HEADER = (
    "% A comment\n@RELATION 'my rows'\n\n@attribute id numeric\n@attribute a REAL\n"
    "@attribute 'b' numeric\n@attribute colour {red,'dark blue',green}\n"
    "@attribute day date yyyy-MM-dd\n@attribute way {up,down}\n\n@data\n"
)
EQUIVALENT_FILES = {
    "semicolons.csv": convert_to_semicolons(REFERENCE_CSV),
    "thousands points.csv": re.sub(r"(\d)(\d{3},)", r"\1.\2", convert_to_semicolons(REFERENCE_CSV)),
    "thousands commas.csv": re.sub(r"(-?\d)(\d{3}\.\d+)", r'"\1,\2"', REFERENCE_CSV),
    "tabs.tsv": REFERENCE_CSV.replace(",", "\t"),
    "pipes.txt": REFERENCE_CSV.replace(",", "|"),
    "bom.csv": "\ufeff" + REFERENCE_CSV,
    "windows.CSV": REFERENCE_CSV.replace("\n", "\r\n"),
    "old mac.csv": REFERENCE_CSV.replace("\n", "\r"),
    "unterminated.csv": REFERENCE_CSV.rstrip(),
    "title.csv": "Export of label, colour and more\nMade by,Ann\n,,,,,\n\n" + REFERENCE_CSV,
    "padded title.csv": "Quarterly report,,,,,\n" + REFERENCE_CSV,
    "excel hint.csv": "sep=;\n" + convert_to_semicolons(REFERENCE_CSV),
    "empty rows.csv": REFERENCE_CSV.replace("\n10,", "\n\n   \n,,,,,\n10,") + ",,,,,\n\n",
    "upper case.csv": " , ".join(HEADER.upper().split(",")) + " \n" + BODY,
    "spaces.csv": REFERENCE_CSV.replace(",", ", "),
    "quoted.csv": re.sub(r"[^,\n]+", r'"\g<0>"', REFERENCE_CSV),
    "trailing commas.csv": REFERENCE_CSV.replace("\n", ",\n"),
    "index column.csv": "".join(
        f"{n or ''},{line}\n" for n, line in enumerate(REFERENCE_CSV.splitlines())
    ),
    "reversed.csv": as_csv([dict(reversed(row.items())) for row in ROWS]),
    "concatenated.csv": as_csv(ROWS[:100]) + as_csv(ROWS[100:]),
    "european dates.csv": reformat_dates("%d.%m.%Y"),
    "american dates.csv": reformat_dates("%m/%d/%y %I:%M %p"),
    "month name dates.csv": reformat_dates("%d %b %Y"),
    "compact dates.csv": reformat_dates("%Y%m%d"),
    "serial numbers.csv": as_csv([row | {"ticket": f"T-{row['id']}"} for row in ROWS]),
    "notes.csv": as_csv(
        [row | {"note": f'"line {row["id"]}\nwith a ""quote"", and more"'} for row in ROWS]
    ),
    "rows.jsonl": as_json_lines(ROWS),
    "bom.ndjson": "\ufeff" + as_json_lines(ROWS).replace("\n", "\r\n\n"),
    "strings.jsonl": as_json_lines(
        [{key: str(value) for key, value in row.items()} for row in ROWS]
    ),
    "array.json": "[" + as_json_lines(ROWS).strip().replace("\n", ",") + "]",
    "rows.csv.gz": gzip.compress(REFERENCE_CSV[:999].encode())
    + gzip.compress(REFERENCE_CSV[999:].encode()),
    "rows.jsonl.zst": zstd.compress(as_json_lines(ROWS).encode()),
    "frames.csv.zst": zstd.compress(REFERENCE_CSV[:999].encode())
    + zstd.compress(REFERENCE_CSV[999:].encode()),
    "rows.parquet": encode_parquet(
        [row | {"day": datetime.date.fromisoformat(row["day"])} for row in ROWS]
    ),
    "moa.arff": ARFF_HEADER
    + "".join(
        f"{row['id']},{row['a']},{row['b']},'{row['colour']}',{row['day']},{row['label']},\n"
        for row in ROWS
    ),
    "sparse.arff": ARFF_HEADER
    + "".join(
        "{{0 {id}, 1 {a}, 2 {b}, 3 '{colour}', 5 {label}}}\n".format_map(row)
        .replace(", 3 'red'", "")
        .replace(", 5 up", "")
        for row in ROWS
    ),
}


@pytest.fixture
def replay(streamens, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_csv, "MIN_CELLS", 1)  # Small files must reach the Arrow reader too.

    def run_replay(content, name="rows.csv", *options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        outputs = ["--predictions", "out.jsonl", "--rejected", "rejected.jsonl"]
        outcome = streamens("replay", name, "--model", "forest", "--json", *outputs, *options)
        return (
            outcome,
            read_json_lines(tmp_path / "out.jsonl"),
            read_json_lines(tmp_path / "rejected.jsonl"),
        )

    return run_replay


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_format_variant_matches_reference_predictions(replay, name):
    _, expected, _ = replay(REFERENCE_CSV)
    outcome, actual, rejected = replay(EQUIVALENT_FILES[name], name)
    assert (outcome.status, rejected) == (0, []), outcome.err
    assert actual == expected


def test_standard_input_accepts_plain_and_gzip(replay, tmp_path):
    (expected,) = replay(REFERENCE_CSV)[0].results
    (tmp_path / "compressed").write_bytes(EQUIVALENT_FILES["rows.csv.gz"])
    with (tmp_path / "compressed").open("rb") as compressed:
        for options in ({"input": REFERENCE_CSV.rstrip()}, {"stdin": compressed}):
            process = run_command("replay", "-", "--model", "forest", "--json", **options)
            assert f'"accuracy": {expected["accuracy"]},' in process.stdout, process.stderr


def test_replay_prints_column_types(replay):
    assert replay(REFERENCE_CSV)[0].err.splitlines()[-4:] == [
        "label: 'label'",
        "numeric: 'a', 'b'",
        "categorical: 'colour'",
        "ignored: 'day' (a date)",
    ]


def test_nested_parquet_flattens_like_json(replay):
    rows = [{"at": {"a": row["a"], "v": [row["b"], 1.0]}, "label": row["label"]} for row in ROWS]
    outcome, actual, _ = replay(encode_parquet(rows), "rows.parquet")
    assert "numeric: 'at.a', 'at.v.0', 'at.v.1'" in outcome.err
    assert actual == replay(as_json_lines(rows), "rows.jsonl")[1]


def test_mixed_column_is_categorical_and_missing_markers_are_null(replay):
    missing = ["", "NA", "n/a", "?", "NULL", "NaN", "-", "None", "#N/A"]
    rows = [row | {"kids": ["0", "1", "2", "3+"][row["id"] % 4]} for row in ROWS]
    rows_with_missing = [
        row | {"b": missing[row["id"] % 9]} if row["id"] % 5 == 0 else row for row in rows
    ]
    outcome, actual, rejected = replay(as_csv(rows_with_missing))
    assert (rejected, "categorical: 'colour', 'kids'" in outcome.err) == ([], True)
    assert (
        actual
        == replay(as_csv([row | {"b": ""} if row["id"] % 5 == 0 else row for row in rows]))[1]
    )


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"900,1,2,red", "wrong_field_count"),
        (b"900,1,5,2,red,up,2024-01-01", "wrong_field_count"),
        (b'900,1,2,"red,up,2024-01-01', "bad_quote"),
        (b"900,1,2,gr\xfcn,up,2024-01-01", "bad_encoding"),
        (b"900,about 5,2,red,up,2024-01-01", "not_a_number"),
        (b"9" * (MAX_MESSAGE_BYTES + 300_000), "too_long"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("line_number", [2, 150, 302])
def test_invalid_line_does_not_affect_other_rows(replay, line, reason, line_number):
    _, expected, _ = replay(REFERENCE_CSV)
    lines = REFERENCE_CSV.encode().splitlines()
    outcome, actual, rejected = replay(
        b"\n".join([*lines[: line_number - 1], line, *lines[line_number - 1 :]])
    )
    assert [(rejection["position"], rejection["reason"]) for rejection in rejected] == [
        (f"rows.csv:{line_number}", reason)
    ]
    assert (outcome.status, actual) == (0, expected)


INVALID_FILES = {
    "no label": (
        REFERENCE_CSV.replace("label", "way"),
        "Its columns are 'id', 'a', 'b', 'colour', 'way', 'day'",
    ),
    "no label, semicolons": (
        convert_to_semicolons(REFERENCE_CSV.replace("label", "way")),
        "Its columns are 'id', 'a', 'b'",
    ),
    "no header": (BODY, "no label column"),
    "no label in JSON": (as_json_lines([{"a": 1, "y": 2}]), "The fields are 'a', 'y'"),
    "empty labels": ("a,label\n1,\n2,\n", "the label column is empty"),
    "empty": ("", "no rows"),
    "only a header": (HEADER + "\n", "no rows"),
    "duplicate column": (REFERENCE_CSV.replace(",b,", ",a,", 1), "names 'a' twice"),
    "UTF-16": (REFERENCE_CSV.encode("utf-16"), "save it as CSV in UTF-8"),
    "continuous label": (as_csv([{"a": n, "target": n / 7} for n in range(3000)]), "not classes"),
    "class limit after sample": (
        as_csv([{"a": n, "target": n * (n > 1200)} for n in range(2300)]),
        "past the limit",
    ),
    "ambiguous": ("a\tlabel\n1,234\tup\n2,345\tdown\n", "decimal comma or a thousands comma"),
    "decimal commas, unquoted": ("a,b,label\n1,5,2,5,up\n", "has 5 fields, but the header has 3"),
    "pretty JSON": ('[\n  {\n    "a": 1,\n    "label": 2\n  }\n]\n', "write one on each line"),
    "truncated gzip": (EQUIVALENT_FILES["rows.csv.gz"][:-200], "cannot read rows.csv"),
    "corrupt gzip": (EQUIVALENT_FILES["rows.csv.gz"][:10] + b"\xff" * 99, "cannot read rows.csv"),
    "truncated zstd": (EQUIVALENT_FILES["frames.csv.zst"][:-200], "cannot read rows.csv"),
    "corrupt zstd": (EQUIVALENT_FILES["frames.csv.zst"][:4] + b"\xff" * 99, "cannot read rows.csv"),
    "truncated Parquet": (EQUIVALENT_FILES["rows.parquet"][:-200], "cannot read rows.csv"),
    "too wide": (",".join(map(str, range(20_000))) + ",label\n", "over the limit"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_error_names_cause(replay, case):
    content, message = INVALID_FILES[case]
    assert message in replay(content, "rows.csv", "--set", "n_models=1")[0].error


FILE_PREFIXES = [
    b"",
    b"a,label\n",
    b"a;b;label\r\n",
    b'{"a":1,"label":2}\n',
    ARFF_HEADER.encode(),
    b"PAR1",
    b"\x1f\x8b",
    b"\x28\xb5\x2f\xfd",
]
FRAGMENTS = st.sampled_from(
    [b",", b";", b"\n", b"\r", b'"', b"'", b"1", b"x", b"{", b"}", b" ", b"\0", b"\\"]
)


@given(st.sampled_from(FILE_PREFIXES), st.lists(FRAGMENTS | st.binary(max_size=3), max_size=30))
@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
def test_fuzzed_file_yields_rows_or_error_message(replay, prefix, fragments):
    outcome, _, _ = replay(prefix + b"".join(fragments), "rows.csv", "--set", "n_models=1")
    assert (
        outcome.results[0]["rows"] if outcome.status == 0 else outcome.error.startswith("error: ")
    )


CELLS = st.sampled_from(
    [
        "1",
        " 2.5",
        "-1e3",
        "",
        "NA",
        "x",
        '"a,b"',
        '"3"',
        ' "q"',
        'a"b',
        '"a"b',
        "nan",
        "+1",
        "0x1",
        "1_0",
    ]
)


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=3))
@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
def test_arrow_reader_matches_fallback_for_csv(replay, rows):
    head = "a,colour,label\n" + "".join(f"{n},{'xy'[n % 2]},{n % 2}\n" for n in range(40))
    content = head + "".join(",".join(row) + "\n" for row in rows) + "5,x,1\n"
    arrow_result = replay(content, "rows.csv", "--set", "n_models=1")[1:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow_csv.ArrowCsvReader, "read_columns", lambda *_: None)
        assert replay(content, "rows.csv", "--set", "n_models=1")[1:] == arrow_result


@pytest.mark.parametrize("line_terminator", ["\n", ",\r\n"])
@pytest.mark.parametrize(
    "line",
    [
        "7,?,2,red,2024-01-01,up",
        " 7 , 1 , 2 , red ,2024-01-01, up ",
        "7,1,2,red,2024-01-01,",
        "7,1,2,red,2024-01-01,up,more",
        "7,1,2,'red',2024-01-01,up",
        "% 7,1,2,red,2024-01-01,up",
        "{0 7,1 1,2 2,3 red,4 ?,5 up}",
        "",
    ],
)
def test_arrow_reader_matches_fallback_for_arff(replay, monkeypatch, line, line_terminator):
    lines = as_csv(
        [{**row, "colour": "green", "label": row["day"], "day": row["label"]} for row in ROWS[:40]]
    ).splitlines()
    content = ARFF_HEADER + line_terminator.join([*lines[1:20], line, *lines[20:], ""])
    arrow_result = replay(content, "rows.arff")[1:]
    monkeypatch.setattr(arrow_csv.ArrowCsvReader, "read_columns", lambda *_: None)
    assert len(arrow_result[0]) >= 40
    assert replay(content, "rows.arff")[1:] == arrow_result


@pytest.mark.parametrize("rate_options", [(), ("--rate", "10000")])
def test_model_categorical_setting_preserves_raw_text(replay, rate_options):
    content = as_csv(
        [{"a": 1, "code": ["007", "7"][n % 2], "label": "xy"[n % 2]} for n in range(300)]
    )
    expected = replay(content, "rows.csv", "--set", "data.categorical=['code']")[1]
    actual = replay(content, "rows.csv", "--set", "categorical=['code']", *rate_options)[1]
    for prediction in expected + actual:
        del prediction["model_version"]  # It hashes the `[data]` table, which differs.
    assert actual == expected
    assert [line["prediction"] for line in expected[-2:]] == ["x", "y"]


def test_wide_file_label_check_uses_full_sample(replay):
    features = {f"x{n}": n for n in range(300)}
    content = as_csv([features | {"label": max(n, 100)} for n in range(1000)])
    assert "has 900 different values in 1000 rows" in replay(content)[0].error


def test_long_arff_file_with_many_classes_is_accepted(replay):
    header = "@relation r\n@attribute a numeric\n@attribute way numeric\n@data\n"
    content = header + "".join(f"1,{n // 2}\n" for n in range(1520))
    outcome, actual, _ = replay(content, "rows.arff", "--set", "n_models=1")
    assert (outcome.status, len(actual)) == (0, 1520)


def test_parquet_numeric_types_match_json(replay):
    columns = {
        "id": pyarrow.array(range(2**55, 2**55 + 300)),
        "single": pyarrow.array([n / 4 if n % 7 else None for n in range(300)], pyarrow.float32()),
        "small": pyarrow.array([n % 9 for n in range(300)], pyarrow.uint8()),
        "gaps": pyarrow.array([n % 5 or None for n in range(300)]),
        "label": pyarrow.array([float(n % 9 > 3) for n in range(300)]),
    }
    table, sink = pyarrow.table(columns), pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    _, actual, rejected = replay(sink.getvalue().to_pybytes(), "rows.parquet")
    assert (len(actual), rejected) == (300, [])
    assert actual == replay(as_json_lines(table.to_pylist()), "rows.jsonl")[1]


def test_decimal_point_is_inferred_for_parenthesized_numbers(replay):
    content = as_csv(generate_events(300))
    _, actual, rejected = replay(re.sub(r"-([\d.]+)", r"(\1)", content))
    assert (actual, rejected) == (replay(content)[1], [])


@pytest.mark.parametrize("decimal", [".", ","])
def test_arrow_reader_parses_every_missing_marker_as_nan(monkeypatch, decimal):
    monkeypatch.setattr(arrow_csv, "MIN_CELLS", 1)
    markers = [*MISSING_VALUES, *map(str.upper, MISSING_VALUES), "None"]
    reader = arrow_csv.ArrowCsvReader(["a", "label"], {"a"}, ";", decimal)
    columns = reader.read_columns([f"{marker};{marker}x\n".encode() for marker in markers])
    assert np.isnan(columns["a"]).tolist() == [True] * len(markers)
