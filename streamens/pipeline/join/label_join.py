"""The label join: it buffers rows until their labels arrive, and labels until their rows do."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from streamens.data.batch import Batch
from streamens.data.schema import Schema
from streamens.data.table import ABSENT
from streamens.errors import BadRecordError
from streamens.jit.arrays import BoolArray, Int64Array
from streamens.pipeline.config import LabelsConfig
from streamens.pipeline.join.bulk import BulkMatcher
from streamens.pipeline.join.counts import JOIN_OUTCOMES, LABEL_STATISTICS
from streamens.pipeline.join.early_learning import EarlyLearningSchedule
from streamens.pipeline.join.fingerprints import compute_fingerprints
from streamens.pipeline.join.matcher import Matcher
from streamens.pipeline.join.result import JoinResult, JoinResultBuilder, iter_unjoined_results
from streamens.pipeline.join.row_encoding import encode_rows
from streamens.pipeline.join.row_profile import FeatureSets, RowProfile
from streamens.pipeline.join.stores import FROM_LABELLED_ROW, GENERATED_KEY_PREFIX, JoinStores
from streamens.pipeline.join.watermarks import Watermarks
from streamens.pipeline.records import POSITION_ID_PREFIX, RecordBatch
from streamens.storage.segmented_store import SegmentReader, SegmentWriter
from streamens.storage.state import State


class LabelJoin:
    """Classifies records as rows or labels, joins them on their key, and expires both.

    `feature_names` and `learned_count` describe what the model learned before this stream.

    Attributes
    ----------
    rows, labels : the pending rows, and the labels whose row has not arrived
    counts : the total of each of `JOIN_OUTCOMES` and `LABEL_STATISTICS`
    record_count : the number of records so far, including invalid ones
    """

    def __init__(
        self, config: LabelsConfig, feature_names: Iterable[object] = (), learned_count: int = 0
    ) -> None:
        self.stores = JoinStores(config)
        self.rows, self.labels = self.stores.rows, self.stores.labels
        self.counts = dict.fromkeys(JOIN_OUTCOMES + LABEL_STATISTICS, 0)
        self.record_count = 0
        self._config = config
        self._profile = RowProfile(feature_names, learned_count)
        self._has_rows_with_ids = False
        self._timeout_seconds = config.wait or math.inf
        self._watermarks = Watermarks(self._timeout_seconds)
        self._schedule = None
        if config.default is not None:
            self._schedule = EarlyLearningSchedule(
                self.stores, self._timeout_seconds, config.learn_early, learned_count
            )
        # The start times of entries that are replaced by the first watermark, unless it is later:
        # -inf for an entry that precedes any event time, and a watermark of uncertain validity.
        self._provisional_times = [-math.inf]

    def join_records(self, records: RecordBatch, schema: Schema) -> Iterator[JoinResult]:
        """Return the rows to predict and learn for the valid records, in order.

        They come in parts, each of which the model with `schema` must process before the next.
        """
        self.record_count += len(records)
        is_valid = np.ones(len(records), np.bool_)
        is_valid[list(records.table.row_errors)] = False
        is_labelled = records.labels.codes != ABSENT
        is_joinable = records.has_id | records.label_only
        needs_join = is_valid & (is_joinable | ~is_labelled)
        # A label's other fields are not used, so an error in them matters only in a row.
        possible_labels = records.feature_error_rows
        needs_join[possible_labels] = (is_labelled & is_joinable)[possible_labels]
        if needs_join.any() or self._config.wait is not None:
            builder, errors = self._join_keyed_records(records, is_valid | needs_join, is_labelled)
            return builder.iter_results(records, errors, schema)
        # Fast path: every record is a labelled row without an id, and nothing can expire.
        rows = np.flatnonzero(is_valid)
        self.counts["received_labels"] += len(rows)
        table = records.table if is_valid.all() else records.table.take(rows)
        predict = ~records.learn_only[rows]
        batch = Batch(table, records.labels.take(rows), records.weights[rows], predict)
        return iter_unjoined_results(batch, rows, records.table.row_errors, schema)

    def _join_keyed_records(
        self, records: RecordBatch, is_included: BoolArray, is_labelled: BoolArray
    ) -> tuple[JoinResultBuilder, dict[int, BadRecordError]]:
        indices, rows = np.flatnonzero(is_included), np.flatnonzero(is_included & ~is_labelled)
        payloads = encode_rows(records.table, rows, records.weights[rows])
        keys, fingerprints = list(map(str, records.join_keys)), [b""] * len(records)
        if records.has_id.any():
            fingerprints = compute_fingerprints(records.table)
        for index in np.flatnonzero(~records.has_id).tolist():
            keys[index], fingerprints[index] = GENERATED_KEY_PREFIX + keys[index], b""

        if self._config.wait is None and not is_included[records.feature_error_rows].any():
            matcher = BulkMatcher(self.stores, self._profile, records, keys, fingerprints)
            label_count = len(indices) - len(rows)
            if not len(rows) and (builder := matcher.add_labelled_rows(indices)):
                self._has_rows_with_ids = True
            elif builder := matcher.add_rows_and_labels(indices, payloads):
                self._has_rows_with_ids |= bool(records.has_id[rows].any())
                self.counts["joined"] += label_count
            if builder is not None:
                self.counts["received_labels"] += label_count
                return builder, records.table.row_errors
        return self._join_sequentially(records, indices, keys, fingerprints, iter(payloads))

    def _join_sequentially(
        self,
        records: RecordBatch,
        indices: Int64Array,
        keys: list[str],
        fingerprints: list[bytes],
        payloads: Iterator[bytes],
    ) -> tuple[JoinResultBuilder, dict[int, BadRecordError]]:
        """Apply the records at `indices` one at a time. Each unlabelled one has a payload."""
        table, row_errors = records.table, dict(records.table.row_errors)
        labels, times = records.labels.to_list(), records.times.tolist()
        has_ids, label_only = records.has_id.tolist(), records.label_only.tolist()
        can_infer = (~records.learn_only).tolist()
        for index in row_errors:
            can_infer[index] = False  # The table lacks the invalid values.
        partitions = records.partitions or [""] * len(records)
        feature_sets, profile, watermarks = FeatureSets(table), self._profile, self._watermarks
        matcher, has_timeout = self._create_matcher(records), self._config.wait is not None

        for index in indices.tolist():
            key, label, time, has_id = keys[index], labels[index], times[index], has_ids[index]
            fingerprint = fingerprints[index]
            is_label = label_only[index] or (
                label is not None
                and has_id
                and self._is_label(key, fingerprint, feature_sets, index, can_infer[index])
            )
            if row_errors and index in row_errors:
                if not is_label:
                    continue
                del row_errors[index]
            if has_timeout:
                self._advance_time(
                    matcher, index, partitions[index], time, None if is_label else key
                )
            if label is None:
                self._has_rows_with_ids |= has_id
                profile.observe_row(feature_sets, index, False)
                start_time = -math.inf if math.isnan(time) else time
                if has_timeout:
                    start_time = watermarks.get_row_start_time(partitions[index], time)
                if not has_id and self.labels.entries:
                    key = self._resolve_row_key(key)
                matcher.add_unlabelled_row(index, key, next(payloads), fingerprint, start_time)
                continue
            self.counts["received_labels"] += 1
            if is_label:
                start_time = time if time > watermarks.maximum else watermarks.maximum
                if key not in self.rows.entries:
                    key = self._resolve_label_key(key)
                matcher.add_label(index, key, label, fingerprint, time, start_time)
            elif has_id:
                self._has_rows_with_ids = True
                profile.observe_row(feature_sets, index, True)
                matcher.add_labelled_row(index, key, label, fingerprint)
            else:
                matcher.builder.add_row(index, label)
        return matcher.builder, row_errors

    def _create_matcher(self, records: RecordBatch) -> Matcher:
        default_label = self._config.default
        if default_label is not None:
            default_label = records.label_aliases.normalize_label(default_label)
        matcher = Matcher(
            self.stores,
            self._profile,
            self.counts,
            default_label,
            self._timeout_seconds,
            self._schedule,
        )
        matcher.watermark = self._watermarks.minimum
        return matcher

    def _is_label(
        self, key: str, fingerprint: bytes, feature_sets: FeatureSets, index: int, can_infer: bool
    ) -> bool:
        """Return whether a record with an id, a label and other fields is a label, not a row.

        `can_infer` allows that to be inferred from the features that it lacks.
        """
        stores = self.stores
        if key in stores.rows.entries:
            return True
        if self._config.default is not None and key in stores.expired_rows.entries:
            return True
        learned = stores.learned_labels.entries.get(key)
        if learned is not None and fingerprint in learned.fingerprints:
            return learned.tag != FROM_LABELLED_ROW
        names, is_known_id = feature_sets.get_names(index), learned is not None
        return can_infer and self._profile.classify_as_label(names, is_known_id)

    def _can_name_position(self, key: str) -> bool:
        """Return whether a label's key may refer to a row by position, and not to a row's id."""
        return not self._has_rows_with_ids or not key.isdecimal()

    def _resolve_label_key(self, key: str) -> str:
        """Return the generated key of the row that a label names by position, or else `key`."""
        stores, generated_key = (
            self.stores,
            GENERATED_KEY_PREFIX + key.removeprefix(POSITION_ID_PREFIX),
        )
        is_known = (
            generated_key in stores.rows.entries
            or generated_key in stores.expired_rows.entries
            or generated_key in stores.learned_labels.entries
        )
        return generated_key if is_known and self._can_name_position(key) else key

    def _resolve_row_key(self, generated_key: str) -> str:
        """Return the key of a pending label that names a row by position, or `generated_key`."""
        key = generated_key.removeprefix(GENERATED_KEY_PREFIX)
        return key if key in self.labels.entries and self._can_name_position(key) else generated_key

    def _advance_time(
        self, matcher: Matcher, index: int, partition: str, time: float, row_key: str | None
    ) -> None:
        """Apply a record's event time, and expire entries. A label has no `row_key`."""
        if math.isnan(time):
            return
        watermarks = self._watermarks
        for key in watermarks.observe_time(partition, time, row_key) or ():
            if (entry := self.rows.entries.get(key)) is not None:
                self.rows.set_entry_time(entry, watermarks.get_watermark(partition))
        watermark = matcher.watermark = watermarks.minimum
        if watermark == -math.inf:
            return
        while self._provisional_times:
            provisional_time = self._provisional_times.pop()
            if not -math.inf < provisional_time <= watermarks.maximum:
                self.stores.replace_entry_times(provisional_time, watermarks.maximum)
        matcher.expire_rows(index, watermark)
        # Only rows expire labels, so that labels can be loaded before the rows of their period.
        if row_key is not None and self.labels.entries:
            matcher.expire_labels(min(watermark, time))

    def import_pending_entries(self, state: State, read_segment: SegmentReader) -> None:
        """Copy into this new join the pending rows and labels of another join's `state`."""
        other = LabelJoin(self._config)
        other.restore_state(state, read_segment)
        self._copy_pending_entries(other)

    def export_pending_entries(self, write_segment: SegmentWriter) -> State:
        """Return a state for `import_pending_entries` that has only the pending entries."""
        copy = LabelJoin(self._config)
        copy._copy_pending_entries(self)
        return copy.get_state(write_segment)

    def _copy_pending_entries(self, other: LabelJoin) -> None:
        self.stores.import_pending_entries(other.stores)
        self._provisional_times = [-math.inf, *other._provisional_times[1:]]
        self._has_rows_with_ids = bool(self.rows)
        if self._schedule is not None and other._schedule is not None:
            delays = self._schedule.delays
            delays.restore_state(other._schedule.delays.get_state())
            delays.shift_row_counts(self.rows.next_sequence - other.rows.next_sequence)

    def get_segment_names(self) -> list[str]:
        return self.stores.get_segment_names()

    def get_state(self, write_segment: SegmentWriter) -> State:
        has_timeout = self._config.wait is not None
        return self.stores.get_state(write_segment) | {
            "counts": self.counts,
            "record_count": self.record_count,
            "has_rows_with_ids": self._has_rows_with_ids,
            "row_profile": self._profile.get_state(),
            "watermarks": self._watermarks.get_state() if has_timeout else None,
            "report_delays": self._schedule.delays.get_state() if self._schedule else None,
            "has_untimed_entries": bool(self._provisional_times) or not has_timeout,
            "provisional_times": self._provisional_times[1:],
        }

    def restore_state(self, state: State, read_segment: SegmentReader) -> None:
        self.stores.restore_state(state, read_segment)
        self.counts.update(state["counts"])
        self.record_count = state["record_count"]
        self._has_rows_with_ids = state["has_rows_with_ids"]
        if state["row_profile"] is not None:
            self._profile.restore_state(state["row_profile"])
        if state["watermarks"] is not None and self._config.wait is not None:
            self._watermarks.restore_state(state["watermarks"])
        if state["report_delays"] is not None and self._schedule is not None:
            self._schedule.delays.restore_state(state["report_delays"])
        has_untimed_entries = state["has_untimed_entries"]
        self._provisional_times = [-math.inf] * has_untimed_entries + state["provisional_times"]
