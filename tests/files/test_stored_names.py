"""The stored keys of file positions, the sink's manifest and recordings."""

import json
import zlib

import msgspec
import pytest

from streamens.connector_api import (
    MAX_MESSAGE_BYTES,
    ONLY_SHARD,
    BadRecordError,
    Commit,
    Context,
    DataConfig,
    InputError,
    Messages,
    Outputs,
    RecordingDecoder,
    TableProfile,
    recording,
)
from streamens.storage.migrations.recordings import migrate_header
from streamens_connectors.files.sink import FileSink, FileSinkSettings
from streamens_connectors.files.source import FileSource, FileSourceSettings

HEADER_LINE = b'{"streamens_recording":2,"config":{},"id_from_location":true}'


def encode_entries(messages):
    return list(map(msgspec.json.encode, recording.iter_entries(messages, now=5.0)))


def decode_entries(lines, header_line=HEADER_LINE):
    messages, line_count = RecordingDecoder(header_line, "night.jsonl").decode_lines(lines, 2)
    assert line_count == len(lines)
    return messages


def test_position_and_manifest_keys(tmp_path):
    content, input_path = b"a,label\n1,x\n", tmp_path / "rows.csv"
    input_path.write_bytes(content)
    context = Context(DataConfig(), state_directory=tmp_path)
    source = FileSource(FileSourceSettings(path=str(input_path)), context)
    source.seek(ONLY_SHARD, None)
    while not source.finished:
        source.poll(10, 0)
    source.close()
    sink = FileSink(FileSinkSettings(path=str(tmp_path / "out.jsonl")), context, source)
    sink.recover_last_commit(ONLY_SHARD)
    commit = Commit(["snapshot"], source.get_position(ONLY_SHARD))
    sink.commit({ONLY_SHARD: (commit, Outputs([b"{}"], [0], [], []))})
    sink.close()

    stat = input_path.stat()
    fingerprint = zlib.crc32(content + content)
    tracked_file = {
        "key": 0,
        "path": str(input_path),
        "inode": stat.st_ino,
        "bookmark": {"offset": 12, "line": 3, "head_bytes": 12, "fingerprint": fingerprint},
        "read_at": [12, stat.st_mtime_ns],
    }
    assert json.loads((tmp_path / "manifest.json").read_text()) == {
        "version": 1,
        "sink_id": sink.get_identity()["id"],
        "shards": {"all": [["snapshot"], {"next_key": 1, "files": [tracked_file]}]},
        "files": {
            "predictions": {"name": "out.jsonl", "size": 3, "checksum": zlib.crc32(b"{}\n")},
            "events": {"name": "out.events.jsonl", "size": 0, "checksum": 0},
            "rejected": {"name": "out.rejected.jsonl", "size": 0, "checksum": 0},
        },
    }
    assert sink.recover_last_commit(ONLY_SHARD) == commit
    sink.close()


def test_recording_format_2_keys_and_round_trip():
    messages = Messages(
        [b"{}", b"\xff", None, BadRecordError("bad_file", "cause")],
        ["a", "b", "c", "d"],
        keys=[b"k", b"", None, None],
        headers=[[("h", b"v"), ("h", None)], [], [], []],
    )
    lines = encode_entries(messages)
    assert msgspec.json.encode(recording.Header(recording.FORMAT_VERSION, {}, True)) == HEADER_LINE
    assert lines == [
        b'{"time":5.0,"source_location":"a","text":"{}","key":"aw==",'
        b'"headers":[["h","dg=="],["h",null]]}',
        b'{"time":5.0,"source_location":"b","base64":"/w==","key":""}',
        b'{"time":5.0,"source_location":"c"}',
        b'{"time":5.0,"source_location":"d","error":["bad_file","cause"]}',
    ]
    assert encode_entries(decode_entries(lines)) == lines


def test_recording_format_1_is_migrated():
    lines = [
        b'{"profile":{"names":["place"],"label":null,"categorical":["place"],"numeric":[],'
        b'"ignored":{"fault":"an id"},"decimal":","}}',
        b'{"time":1.5,"place":"t/0/0","text":"{\\"place\\":1}"}',
        b'{"time":2.0,"place":"t/0/1","base64":"/w=="}',
        b'{"time":3.0,"place":"t/0/2","fault":["too_long","cause"]}',
    ]
    messages = decode_entries(lines, b'{"streamens_recording":1,"config":{},"named_by_place":true}')
    assert messages.payloads[:2] == [b'{"place":1}', b"\xff"]
    assert messages.payloads[2].args == ("too_long", "cause")
    assert messages.source_locations == ["t/0/0", "t/0/1", "t/0/2"]
    assert (messages.times, messages.keys) == ([1.5, 2.0, 3.0], [None] * 3)
    assert messages.id_from_location
    assert messages.profile == TableProfile(["place"], None, ["place"], [], {"fault": "an id"}, ",")


def test_header_migration_does_not_mutate_input():
    header = {"named_by_place": True}
    assert migrate_header(header, 1) == {"id_from_location": True}
    assert header == {"named_by_place": True}


@pytest.mark.parametrize(
    ("header_line", "entry_line", "message"),
    [
        (b'{"streamens_recording":3}', b"{}", "from a newer streamens"),
        (b'{"streamens_recording":2}', b"{}", "night.jsonl:1: the recording is damaged"),
        (HEADER_LINE, b'{"key":"!"}', "night.jsonl:2: the recording is damaged"),
        (b'{"streamens_recording":1,"config":{},"named_by_place":true}', b"[]", "night.jsonl:2"),
    ],
)
def test_invalid_recording_raises_input_error(header_line, entry_line, message):
    with pytest.raises(InputError, match=message):
        decode_entries([entry_line], header_line)


@pytest.mark.parametrize(("key_size", "is_recorded"), [(1_000_000, True), (3_500_000, False)])
def test_recorded_line_with_large_key_is_within_line_limit(key_size, is_recorded):
    payload = b"\x01" * 500_000  # Each byte takes six as JSON text.
    (line,) = encode_entries(Messages([payload], ["a"], keys=[b"k" * key_size]))
    assert len(line) < MAX_MESSAGE_BYTES
    (decoded,) = decode_entries([line]).payloads
    assert decoded == payload if is_recorded else decoded.reason == "too_long"


def test_select_range_keeps_metadata_aligned():
    messages = Messages([b"1", b"2"], ["a", "b"], [1.0, 2.0], keys=[b"x", b"y"], headers=[[], []])
    assert messages.select_range(1, 2) == Messages([b"2"], ["b"], [2.0], keys=[b"y"], headers=[[]])
