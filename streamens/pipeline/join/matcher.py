"""The state transitions of the join: what each row, label and timeout does to the stores."""

import math

from streamens.data.schema import MAX_FEATURES
from streamens.data.values import MAX_NAME_LENGTH, Label
from streamens.pipeline.join.early_learning import EarlyLearningSchedule
from streamens.pipeline.join.fingerprints import append_fingerprint
from streamens.pipeline.join.result import JoinResultBuilder
from streamens.pipeline.join.row_encoding import decode_features, decode_value, encode_value
from streamens.pipeline.join.row_profile import RowProfile
from streamens.pipeline.join.stores import (
    FROM_DEFAULT,
    FROM_LABEL_RECORD,
    FROM_LABELLED_ROW,
    IMPORTED,
    JoinStores,
)
from streamens.storage.segmented_store import Entry


class Matcher:
    """Applies the records of one batch to `stores`, and collects the model's rows in `builder`.

    Each `index` is that of the record being applied. A `start_time` is where a timeout begins.
    `schedule` is None without a default label. The caller keeps `watermark` up to date.
    """

    def __init__(
        self,
        stores: JoinStores,
        profile: RowProfile,
        counts: dict[str, int],
        default_label: Label | None,
        timeout_seconds: float,
        schedule: EarlyLearningSchedule | None,
    ) -> None:
        self.builder = JoinResultBuilder()
        self.watermark = -math.inf
        self._schedule = schedule
        self._stores, self._profile, self._counts = stores, profile, counts
        self._default_label = default_label
        self._encoded_default = encode_value(default_label)
        self._timeout_seconds = timeout_seconds

    def add_unlabelled_row(
        self, index: int, key: str, payload: bytes, fingerprint: bytes, start_time: float
    ) -> None:
        """Predict a row, and buffer it unless it is a duplicate or its label arrived first."""
        stores, counts = self._stores, self._counts
        if self._is_resolved(key, fingerprint):
            counts["duplicate_rows"] += 1
            self.builder.add_row(index, None)
            return
        if (pending := stores.rows.entries.get(key)) is not None:
            counts["duplicate_rows"] += 1
            if fingerprint == pending.fingerprints or not self._can_replace(payload):
                self.builder.add_row(index, None)
                return
        elif key in stores.labels.entries and (early := stores.labels.pop_entry(key)):
            self._profile.has_separate_labels = True
            if self._default_label is None:
                counts["joined"] += 1
                stores.put_learned_label(key, early.payload, fingerprint, FROM_LABEL_RECORD)
                self.builder.add_row(index, decode_value(early.payload))
                return
            stores.deferred_labels.put_entry(key, start_time, early.payload)
        schedule, label_count = self._schedule, counts["received_labels"] - counts["early_labels"]
        if schedule is not None and schedule.observe_row(self.watermark, label_count):
            self._release_due_rows(index, schedule)
        entry = stores.rows.put_entry(key, start_time, payload, fingerprint)
        self.builder.add_buffered_row(index, entry)
        if schedule is not None and pending is None:
            schedule.schedule_row(entry)
            if self._has_report(key):
                schedule.schedule_report(entry, self.watermark)
        while (evicted := stores.evict_row()) is not None:
            counts["evicted"] += 1
            counts["unmatched"] += stores.deferred_labels.pop_entry(evicted.key) is not None
            stores.pop_provisional_label(evicted.key)

    def _has_report(self, key: str) -> bool:
        deferred = self._stores.deferred_labels.entries.get(key)
        return deferred is not None and deferred.payload != self._encoded_default

    def _release_due_rows(self, index: int, schedule: EarlyLearningSchedule) -> None:
        """Learn each due row with its report, or else with the default label. It stays pending."""
        stores, part_start = self._stores, self.builder.row_count
        while (due := stores.scheduled_rows.pop_expired_entry(self.watermark)) is not None:
            entry, survival = stores.rows.entries[due.key], 0.0
            if self._has_report(due.key):
                encoded_label = stores.deferred_labels.entries[due.key].payload
            else:
                encoded_label = self._encoded_default
                survival = schedule.delays.compute_survival(self.watermark - entry.time)
            previous = stores.provisional_labels.entries.get(due.key)
            if previous is not None and previous.payload == encoded_label:
                continue
            self._counts["provisional_labels"] += 1
            stores.provisional_labels.put_entry(due.key, 0.0, encoded_label)
            weight_factor = stores.sampler.compute_weight_factor(entry)
            label = decode_value(encoded_label)
            self.builder.add_provisional_row(index, entry, label, weight_factor, survival)
        if self.builder.row_count > part_start:
            self.builder.split_parts_at(part_start)

    def _is_resolved(self, key: str, fingerprint: bytes) -> bool:
        """Return whether an unlabelled row repeats a row that has been learned."""
        stores = self._stores
        if (learned := stores.learned_labels.entries.get(key)) is not None:
            if learned.tag != FROM_LABELLED_ROW or fingerprint in learned.fingerprints:
                return True
            stores.learned_labels.pop_entry(key)
        if key in stores.expired_rows.entries:
            if self._default_label is not None:
                return True
            stores.expired_rows.pop_entry(key)
        return False

    def _can_replace(self, payload: bytes) -> bool:
        """Return whether a row with other features replaces the pending row with its id.

        It does not if it is a fragment, or if the model would reject it when its label arrives.
        """
        names = frozenset(map(str, decode_features(payload)))
        return (
            not self._profile.lacks_features(names)
            and len(names) <= MAX_FEATURES
            and max(map(len, names)) <= MAX_NAME_LENGTH
        )

    def add_labelled_row(self, index: int, key: str, label: Label, fingerprint: bytes) -> None:
        """Predict a row, and learn it unless it has been learned. Its id must not be pending."""
        stores, encoded_label, fingerprints = self._stores, encode_value(label), fingerprint
        if (learned := stores.learned_labels.entries.get(key)) is not None:
            if fingerprint in learned.fingerprints:
                is_duplicate = learned.payload == encoded_label
                self._counts["duplicate_rows" if is_duplicate else "corrected_labels"] += 1
                self.builder.add_row(index, None)
                return
            fingerprints = append_fingerprint(learned.fingerprints, fingerprint)
        if key in stores.labels.entries and (early := stores.labels.pop_entry(key)):
            self._count_repeated_label(early.payload, encoded_label)
        if key in stores.expired_rows.entries:
            stores.expired_rows.pop_entry(key)
        stores.put_learned_label(key, encoded_label, fingerprints, FROM_LABELLED_ROW)
        self.builder.add_row(index, label)

    def add_label(
        self, index: int, key: str, label: Label, fingerprint: bytes, time: float, start_time: float
    ) -> None:
        """Apply a label to its row, or buffer it. `time` is the label's own time, or NaN."""
        stores, encoded_label = self._stores, encode_value(label)
        if key in stores.rows.entries:
            self._profile.has_separate_labels = True
            self._label_pending_row(index, key, label, encoded_label, fingerprint)
        elif (expired := stores.expired_rows.entries.get(key)) is not None:
            self._profile.has_separate_labels = True
            self._label_expired_row(index, expired, label, fingerprint, time)
        elif (learned := stores.learned_labels.entries.get(key)) is not None:
            self._counts["late_labels"] += learned.tag == FROM_DEFAULT
            self._count_repeated_label(learned.payload, encoded_label)
        else:
            if (previous := stores.labels.entries.get(key)) is None:
                self._counts["early_labels"] += 1
                stores.sampler.record_unmatched_label()
            elif self._count_repeated_label(previous.payload, encoded_label):
                return
            stores.labels.put_entry(key, start_time, encoded_label)
            while stores.evict_label() is not None:
                self._counts["unmatched"] += 1

    def _label_pending_row(
        self, index: int, key: str, label: Label, encoded_label: bytes, fingerprint: bytes
    ) -> None:
        stores = self._stores
        if (previous := stores.deferred_labels.entries.get(key)) is not None:
            self._count_repeated_label(previous.payload, encoded_label)
            fingerprint = append_fingerprint(previous.fingerprints, fingerprint)
        if self._default_label is not None:
            # The label is final when its row expires, so that all classes are scored equally late.
            had_report = self._has_report(key)
            stores.deferred_labels.put_entry(key, 0.0, encoded_label, fingerprint)
            if self._schedule is not None and not had_report and self._has_report(key):
                self._schedule.schedule_report(stores.rows.entries[key], self.watermark)
        elif (entry := stores.rows.pop_entry(key)) is not None:
            if previous is not None:  # An earlier config had `labels.default`.
                stores.deferred_labels.pop_entry(key)
            self._release_joined_row(index, entry, label, encoded_label, fingerprint)

    def _label_expired_row(
        self, index: int, entry: Entry, label: Label, fingerprint: bytes, time: float
    ) -> None:
        """Learn a late label as a correction, unless it equals the default or is overdue.

        Without a default label, it is learned only if its own time is within the row's timeout.
        """
        stores, counts, encoded_label = self._stores, self._counts, encode_value(label)
        counts["late_labels"] += 1
        has_default = self._default_label is not None
        if has_default and encoded_label == self._encoded_default:
            counts["duplicate_labels"] += 1
        elif has_default or time <= entry.time + self._timeout_seconds:
            counts["corrected_labels"] += 1
            counts["learned_corrections"] += 1
            stores.expired_rows.pop_entry(entry.key)
            fingerprints = entry.fingerprints + fingerprint
            stores.put_learned_label(entry.key, encoded_label, fingerprints, FROM_LABEL_RECORD)
            # A defaulted row has already been scored.
            self.builder.add_released_row(index, entry, label, entry.tag, not has_default)
        else:
            counts["unmatched"] += 1

    def _count_repeated_label(self, previous_label: bytes, label: bytes) -> bool:
        """Count a second label for an id, and return whether it equals the first."""
        is_duplicate = previous_label == label
        self._counts["duplicate_labels" if is_duplicate else "corrected_labels"] += 1
        return is_duplicate

    def _release_joined_row(
        self, index: int, entry: Entry, label: Label, encoded_label: bytes, fingerprints: bytes
    ) -> None:
        stores = self._stores
        self._counts["joined"] += 1
        fingerprints = entry.fingerprints + fingerprints
        stores.put_learned_label(entry.key, encoded_label, fingerprints, FROM_LABEL_RECORD)
        weight_factor = stores.sampler.record_match(entry, stores.rows.next_sequence)
        self._add_final_row(index, entry, label, encoded_label, weight_factor)

    def _add_final_row(
        self, index: int, entry: Entry, label: Label, encoded_label: bytes, weight_factor: float
    ) -> None:
        """Score a row, and learn it unless it has been learned early with the same label."""
        self.builder.add_released_row(index, entry, label, weight_factor, entry.tag != IMPORTED)
        if self._stores.pop_provisional_label(entry.key) == encoded_label:
            self.builder.mark_last_row_as_learned()

    def expire_rows(self, index: int, watermark: float) -> None:
        """Remove the rows whose timeout ended before `watermark`, and learn those with a label."""
        stores, builder, default_label = self._stores, self.builder, self._default_label
        cutoff_time = watermark - self._timeout_seconds
        while (entry := stores.rows.pop_expired_entry(cutoff_time)) is not None:
            if (deferred := stores.deferred_labels.pop_entry(entry.key)) is not None:
                label = decode_value(deferred.payload)
                self._release_joined_row(
                    index, entry, label, deferred.payload, deferred.fingerprints
                )
                continue
            weight_factor = stores.sampler.record_match(entry, stores.rows.next_sequence)
            if default_label is None:
                self._counts["expired"] += 1
                stores.pop_provisional_label(entry.key)
            else:
                self._counts["defaulted"] += 1
                stores.put_learned_label(
                    entry.key, self._encoded_default, entry.fingerprints, FROM_DEFAULT
                )
                self._add_final_row(
                    index, entry, default_label, self._encoded_default, weight_factor
                )
            builder.replace_entry(entry, stores.put_expired_row(entry, weight_factor))

    def expire_labels(self, watermark: float) -> None:
        """Remove the labels whose timeout ended before `watermark`."""
        while self._stores.labels.pop_expired_entry(watermark - self._timeout_seconds) is not None:
            self._counts["unmatched"] += 1
