"""The recording format: JSON Lines, with a header and then one entry per message."""

import functools
from collections.abc import Iterator, Sequence
from typing import cast

import msgspec
from msgspec import field

from streamens.codecs.inference import TableProfile
from streamens.connector_api.contracts import Columns, MessageHeaders, Messages
from streamens.errors import BadRecordError, InputError
from streamens.storage.migrations import recordings as migrations
from streamens.storage.state import State

FORMAT_VERSION = migrations.FORMAT_VERSION
_VERSION_KEY = "streamens_recording"
# The first bytes of every recording.
FILE_PREFIX = f'{{"{_VERSION_KEY}":'.encode()
# Escaping and base64 enlarge a message, and its line must stay below `MAX_MESSAGE_BYTES`.
MAX_RECORDED_BYTES = 2 << 20
MAX_ESCAPED_BYTES = 3 << 20


class Header(msgspec.Struct):
    """The first line. `config` holds the service's tables data, labels, decision and model."""

    format_version: int = field(name=_VERSION_KEY)
    config: State = field(name="config")
    id_from_location: bool = field(name="id_from_location")


class Entry(msgspec.Struct, omit_defaults=True):
    """A message, the error of an unreadable record, or the profile of the entries that follow.

    time : the transport's timestamp, or else the time of recording, in seconds since the epoch
    text, base64 : the value, as text if it is UTF-8; neither is set for a message without one
    error : the reason and message of a `BadRecordError`
    key, headers : the key and the header values are stored in base64
    """

    time: float = field(default=0.0, name="time")
    source_location: str = field(default="", name="source_location")
    text: str | None = field(default=None, name="text")
    base64: bytes | None = field(default=None, name="base64")
    error: tuple[str, str] | None = field(default=None, name="error")
    profile: TableProfile | None = field(default=None, name="profile")
    key: bytes | None = field(default=None, name="key")
    headers: MessageHeaders = field(default=(), name="headers")


def is_recording(first_line: bytes) -> bool:
    return first_line.startswith(FILE_PREFIX)


def read_header(line: bytes, file_name: str) -> Header:
    """Decode the first line of a recording of any supported format."""
    try:
        header = msgspec.json.decode(line)
        version = header[_VERSION_KEY]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{file_name} is a recording from a newer streamens (format {version}; this "
                f"release reads up to {FORMAT_VERSION}); upgrade streamens"
            )
        return msgspec.convert(migrations.migrate_header(header, version), Header)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file_name}:1: the recording is damaged here: {error}") from None


def iter_entries(batch: Messages | Columns, now: float) -> Iterator[Entry]:
    """Yield an entry for each record. `now` is the time of those without a timestamp."""
    if isinstance(batch, Columns):
        batch = Messages(list(map(batch.encode_row, range(len(batch)))), batch.source_locations)
    times, keys, headers = batch.times, batch.keys, batch.headers
    for index, payload in enumerate(batch.payloads):
        entry = Entry(times[index] if times else now, batch.source_locations[index])
        if keys:
            entry.key = keys[index]
        if headers:
            entry.headers = headers[index] or ()
        _store_payload(entry, payload)
        yield entry


def _store_payload(entry: Entry, payload: bytes | BadRecordError | None) -> None:
    """Set the value or the error of `entry`. Its key and headers count toward the size limit."""
    has_metadata = entry.key or entry.headers
    metadata_bytes = len(msgspec.json.encode((entry.key, entry.headers))) if has_metadata else 0
    if metadata_bytes + (len(payload) if isinstance(payload, bytes) else 0) > MAX_RECORDED_BYTES:
        entry.key, entry.headers = None, ()
        payload = BadRecordError(
            "too_long", f"the message is over the recording limit of {MAX_RECORDED_BYTES} bytes"
        )
    if isinstance(payload, BadRecordError):
        entry.error = (payload.reason, payload.message)
    elif payload is not None:
        try:
            entry.text = payload.decode()
        except UnicodeDecodeError:
            entry.base64 = payload
        if entry.text and metadata_bytes + len(msgspec.json.encode(entry.text)) > MAX_ESCAPED_BYTES:
            entry.text, entry.base64 = None, payload


@functools.cache
def _create_entry_type(format_version: int) -> type[Entry]:
    """Return a subclass of `Entry` whose fields have the stored keys of `format_version`."""
    fields = []
    for entry_field in msgspec.structs.fields(Entry):
        key = migrations.get_entry_key(entry_field.encode_name, format_version)
        definition = field(default=entry_field.default, name=key)
        fields.append((entry_field.name, entry_field.type, definition))
    return cast("type[Entry]", msgspec.defstruct("StoredEntry", fields, bases=(Entry,)))


class RecordingDecoder:
    """Decodes the lines of one recording, of any supported format, into `Messages`."""

    def __init__(self, header_line: bytes, file_name: str) -> None:
        self._file_name = file_name
        self._header = read_header(header_line, file_name)
        self._profile: TableProfile | None = None
        entry_type = _create_entry_type(self._header.format_version)
        self._decode_entry = msgspec.json.Decoder(entry_type).decode

    def decode_lines(self, lines: Sequence[bytes], first_line_number: int) -> tuple[Messages, int]:
        """Return the messages up to the next change of profile, and the count of lines consumed."""
        entries: list[Entry] = []
        for index, line in enumerate(lines):
            try:
                entry = self._decode_entry(line)
            except ValueError, RecursionError:
                raise InputError(
                    f"{self._file_name}:{first_line_number + index}: the recording is damaged here"
                ) from None
            if entry.profile is None:
                entries.append(entry)
            elif entries:
                return self._build_messages(entries), index
            else:
                self._profile = entry.profile
        return self._build_messages(entries), len(lines)

    def _build_messages(self, entries: Sequence[Entry]) -> Messages:
        payloads = [
            BadRecordError(*entry.error)
            if entry.error
            else (entry.base64 if entry.text is None else entry.text.encode())
            for entry in entries
        ]
        return Messages(
            payloads,
            [entry.source_location for entry in entries],
            [entry.time for entry in entries],
            self._header.id_from_location,
            self._profile,
            keys=[entry.key for entry in entries],
            headers=[entry.headers for entry in entries],
        )
