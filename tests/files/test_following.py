"""Following files and directories through appends, rotation and partial writes."""

import gzip
import itertools
import json
import os
import random
import time

import pytest

from streamens.connector_api import Assignment, Context, DataConfig, InputError, Messages
from streamens_connectors.files.source import FileSource, FileSourceSettings
from tests.events import as_csv, as_json_lines, build_file_service_config, generate_events
from tests.files.test_formats import encode_parquet
from tests.processes import read_json_lines, wait_until

ROWS = generate_events(100)


class Follower:
    """Polls a source. With `restarts`, each call creates a new source at the saved position."""

    def __init__(self, path, restarts, follow=True):
        self._settings = FileSourceSettings(path=str(path), follow=follow)
        self._restarts, self._source, self._position = restarts, None, None
        self.error_reasons = []

    def read_ids(self):
        if self._source is None or self._restarts:
            self._source = FileSource(self._settings, Context(DataConfig()))
        ids = []
        while items := self._source.poll(1000, 0.08):
            for item in items:
                if isinstance(item, Assignment):
                    self._source.seek("all", self._position)
                    continue
                records = item.records
                for message in (
                    records.payloads
                    if isinstance(records, Messages)
                    else map(records.encode_row, range(len(records)))
                ):
                    if isinstance(message, Exception):
                        self.error_reasons.append(message.reason)
                    else:
                        ids += [
                            int(value)
                            for key, value in json.loads(message).items()
                            if key.lower() == "id"
                        ]
        self._position = json.loads(json.dumps(self._source.get_position("all")))
        if self._restarts:
            self._source.close()
        return ids


@pytest.fixture(params=[False, True], ids=["running", "restarted"])
def create_follower(request):
    return lambda path: Follower(path, request.param)


def append_to_file(path, text):
    with path.open("ab") as file:
        file.write(text.encode() if isinstance(text, str) else text)


@pytest.mark.parametrize("serialize", [as_csv, as_json_lines])
def test_appends_split_at_any_offset_are_read_once(create_follower, serialize, tmp_path):
    path, rng = tmp_path / "rows", random.Random(0)
    preamble = "A title\r\n" if serialize is as_csv else ""
    text = preamble + serialize(ROWS).replace("\n", "\r\n")
    path.touch()
    follower, ids = create_follower(path), []
    split_offsets = [0, 3, 9, 12, 32, 40, *sorted(rng.sample(range(41, len(text)), 5)), len(text)]
    for start, stop in itertools.pairwise(split_offsets):
        append_to_file(path, text[start:stop])
        ids += follower.read_ids()
    assert (ids, follower.error_reasons) == (list(range(100)), [])


def test_rotated_file_is_drained_before_new_file(create_follower, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(as_csv(ROWS[:30]))
    follower = create_follower(path)
    assert follower.read_ids() == list(range(30))
    append_to_file(path, as_csv(ROWS[30:50], header=False))
    path.rename(tmp_path / "rows.csv.1")
    path.write_text(as_csv(ROWS[50:70]))
    assert follower.read_ids() == list(range(30, 70))
    path.write_text(as_csv(ROWS[70:]))
    assert follower.read_ids() == list(range(70, 100))
    assert follower.read_ids() == []


def test_directory_of_mixed_formats_is_read_once(create_follower, tmp_path):
    follower = create_follower(tmp_path)
    assert follower.read_ids() == []
    (tmp_path / "part-10.jsonl").write_text(as_json_lines(ROWS[20:40]))
    (tmp_path / "part-2.csv").write_text(
        as_csv([dict(reversed(row.items())) for row in ROWS[:20]]).upper()
    )
    for name in ("notes.md", ".hidden.csv", "copy.csv.tmp"):
        (tmp_path / name).write_text(as_csv(ROWS))
    assert follower.read_ids() == list(range(40))

    (tmp_path / "part-2.csv.1.gz").write_bytes(
        gzip.compress((tmp_path / "part-2.csv").read_bytes())
    )
    (tmp_path / "part-2.csv").unlink()
    (tmp_path / "part-10.jsonl").rename(tmp_path / "renamed.jsonl")
    gzip_bytes, parquet_bytes = (
        gzip.compress(as_csv(ROWS[40:70]).encode()),
        encode_parquet(ROWS[70:]),
    )
    append_to_file(tmp_path / "x.csv.gz", gzip_bytes[:100])
    append_to_file(tmp_path / "y.parquet", parquet_bytes[:100])
    (tmp_path / "z.csv").write_bytes(as_csv(ROWS).encode("utf-16"))
    assert follower.read_ids() == []
    append_to_file(tmp_path / "x.csv.gz", gzip_bytes[100:])
    append_to_file(tmp_path / "y.parquet", parquet_bytes[100:])
    assert follower.read_ids() == list(range(40, 100))
    assert follower.error_reasons == ["bad_file"]


def test_unterminated_line_is_read_once_file_is_superseded(create_follower, tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(ROWS[:10]).rstrip())
    os.utime(tmp_path / "a.csv", (0, time.time() - 100))
    follower = create_follower(tmp_path / "*.csv")
    assert follower.read_ids() == list(range(9))
    (tmp_path / "b.csv").write_text(as_csv(ROWS[10:20]))
    assert follower.read_ids() == list(range(9, 20))


def test_rewritten_file_raises_without_follow(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(as_csv(ROWS[:50]))
    follower = Follower(path, restarts=True, follow=False)
    follower.read_ids()
    path.write_text(as_csv(ROWS[1:]))
    with pytest.raises(InputError, match="has changed before line 52"):
        follower.read_ids()


def test_followed_directory_is_exactly_once_across_sigkill(start_service, tmp_path):
    inbox, rows, rng = tmp_path / "inbox", generate_events(60_000), random.Random(0)
    inbox.mkdir()
    tables = build_file_service_config(
        "inbox", source={"follow": True}, state={"commit_every": 0.05}
    )
    output = tmp_path / "predictions.jsonl"
    for index in range(5):
        service = start_service(tables).wait_until_ready()
        batch = rows[index * 12_000 : (index + 1) * 12_000]
        text = (as_json_lines if index % 2 else as_csv)(batch)
        path = inbox / f"part-{index}.{'jsonl' if index % 2 else 'csv'}"
        split_offset = rng.randrange(len(text))
        append_to_file(path, text[:split_offset])
        time.sleep(rng.uniform(0.05, 0.3))
        service.kill()
        append_to_file(path, text[split_offset:])
    service = start_service(tables)
    wait_until(lambda: service.get_metric("rows_total") >= 60_000)
    assert service.stop() == 0
    assert [line["id"] for line in read_json_lines(output)] == list(range(60_000))
