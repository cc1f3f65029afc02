"""Durable writing of snapshots, segments and blobs, before the sink commits them."""

import functools
import logging
import time

from streamens.connector_api.contracts import Commit, Position
from streamens.errors import DamagedSnapshotError
from streamens.pipeline.pipeline import Pipeline
from streamens.service.checkpoint.contents import SnapshotFiles, get_snapshot_contents
from streamens.service.config import ServiceConfig
from streamens.storage import container
from streamens.storage.blob_chain import BlobChain
from streamens.storage.container import BLOB_EXTENSION, EncodedSnapshot
from streamens.storage.snapshot_store import (
    SEGMENT_EXTENSION,
    SNAPSHOT_EXTENSION,
    SnapshotStore,
    parse_sequence_number,
)
from streamens.storage.state import State

logger = logging.getLogger(__name__)


class CheckpointWriter:
    """Writes one shard's snapshots under increasing sequence numbers.

    Snapshots with even and with odd numbers use separate blob chains. A snapshot therefore shares
    no blob with its predecessor, and recovery can fall back to it whichever blob is damaged.

    Attributes
    ----------
    sequence : the sequence number of the last snapshot, or -1
    retained_snapshots : the snapshots that recovery can fall back to, newest first
    """

    def __init__(
        self,
        store: SnapshotStore,
        config: ServiceConfig,
        sequence: int,
        retained_snapshots: list[SnapshotFiles],
    ) -> None:
        self.sequence = sequence
        self.retained_snapshots = retained_snapshots
        self._store = store
        self._config = config
        self._uncommitted_files: list[str] = []
        self._chains: dict[int, BlobChain] = {}  # by the sequence number that last used each

    def write_snapshot(
        self, pipeline: Pipeline, position: Position
    ) -> tuple[Commit, EncodedSnapshot]:
        """Write the next snapshot, and return the commit that names it and its encoded contents."""
        sequence = self.sequence + 1
        predecessors = self.retained_snapshots[: self._config.state.keep_snapshots - 1]

        def create_file(extension: str, data: bytes) -> str:
            name = self._store.create_file(sequence, extension, data)
            self._uncommitted_files.append(name)
            return name

        def write_segment(segment: State) -> str:
            return create_file(SEGMENT_EXTENSION, container.encode(segment))

        snapshot = {
            **get_snapshot_contents(pipeline, self._config, write_segment),
            "shard": self._store.shard,
            "sequence": sequence,
            "written_at": time.time(),
            "position": position,
            "predecessors": [files.get_state() for files in predecessors],
        }
        chain = self._chains.pop(sequence - 2, None) or self._read_chain(sequence - 2)
        write_blob = functools.partial(create_file, BLOB_EXTENSION)
        encoded = container.encode_incrementally(snapshot, chain, write_blob)
        name = create_file(SNAPSHOT_EXTENSION, encoded.data)
        self.sequence, self._chains[sequence] = sequence, chain
        latest = SnapshotFiles(name, pipeline.join.get_segment_names() + chain.get_blob_names())
        self.retained_snapshots = [latest, *predecessors]
        return Commit([files.snapshot for files in self.retained_snapshots], position), encoded

    def _read_chain(self, sequence: int) -> BlobChain:
        """Return the chain of snapshot `sequence` from before a restart, or else an empty chain.

        Only the direct predecessor of the committed snapshot qualifies. After a fallback, an older
        snapshot's blobs could still be deleted by a previous worker that was paused.
        """
        names = [files.snapshot for files in self.retained_snapshots[:2]]
        if list(map(parse_sequence_number, names)) == [sequence + 1, sequence]:
            location, read_file = self._store.format_location(names[1]), self._store.read_bytes
            try:
                return container.read_blob_chain(read_file(names[1]), location, read_file)
            except DamagedSnapshotError as error:
                logger.warning("starting a new blob chain: %s", error)
        return BlobChain()

    def delete_uncommitted_files(self) -> None:
        """Delete the files of a failed attempt, or repeated attempts would fill the disk."""
        self._store.delete_files(self._uncommitted_files)

    def mark_commit_started(self) -> None:
        """Keep the files written so far, since a commit may succeed even if the sink raises."""
        self._uncommitted_files = []
