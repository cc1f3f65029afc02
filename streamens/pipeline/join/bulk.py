"""Columnar equivalents of the `Matcher`'s transitions, for the two most common kinds of batch.

They apply to a join without a timeout, and to a batch without duplicates, early labels or
evictions. For any other batch they change nothing and return None.
"""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from streamens.data.table import ABSENT, Column
from streamens.jit.arrays import Int64Array
from streamens.pipeline.join.result import JoinResultBuilder
from streamens.pipeline.join.row_encoding import encode_value
from streamens.pipeline.join.row_profile import FeatureSets, RowProfile
from streamens.pipeline.join.stores import FROM_LABEL_RECORD, FROM_LABELLED_ROW, JoinStores
from streamens.pipeline.records import RecordBatch


class BulkMatcher:
    """Applies the records at `indices`. `keys` and `fingerprints` have one item per record."""

    def __init__(
        self,
        stores: JoinStores,
        profile: RowProfile,
        records: RecordBatch,
        keys: list[str],
        fingerprints: list[bytes],
    ) -> None:
        self._stores, self._profile, self._records = stores, profile, records
        self._keys, self._fingerprints = keys, fingerprints

    def add_labelled_rows(self, indices: Int64Array) -> JoinResultBuilder | None:
        """Apply records that all have a label."""
        records, keys = self._records, _select_items(self._keys, indices)
        feature_sets = FeatureSets(records.table)
        if not (
            (records.has_id & ~records.label_only)[indices].all()
            and self._are_new_keys(keys)
            and self._profile.classifies_all_as_rows(feature_sets.find_common_names(indices))
        ):
            return None
        self._profile.observe_rows(feature_sets, indices, is_labelled=True)
        fingerprints = _select_items(self._fingerprints, indices)
        self._put_learned_labels(keys, indices, fingerprints, FROM_LABELLED_ROW)
        return JoinResultBuilder.from_rows(indices, records.labels.take(indices).to_list())

    def add_rows_and_labels(
        self, indices: Int64Array, payloads: list[bytes]
    ) -> JoinResultBuilder | None:
        """Apply unlabelled rows, which have `payloads`, and labels whose rows are pending."""
        records, stores = self._records, self._stores
        is_labelled = records.labels.codes[indices] != ABSENT
        buffered_rows, matched_rows = np.flatnonzero(~is_labelled), np.flatnonzero(is_labelled)
        row_indices, label_indices = indices[buffered_rows], indices[matched_rows]
        row_keys = _select_items(self._keys, row_indices)
        label_keys = _select_items(self._keys, label_indices)
        rows_by_key = dict(zip(row_keys, buffered_rows.tolist(), strict=True))
        arrival_rows = np.array([rows_by_key.get(key, ABSENT) for key in label_keys], np.int64)
        earlier_keys = itertools.compress(label_keys, (arrival_rows == ABSENT).tolist())
        if not (
            self._are_new_keys(row_keys)
            and len(set(label_keys)) == len(label_keys)
            and (arrival_rows < matched_rows).all()
            and all(map(stores.rows.entries.__contains__, earlier_keys))
            and stores.has_capacity(row_keys, payloads)
        ):
            return None

        self._profile.observe_rows(FeatureSets(records.table), row_indices, is_labelled=False)
        self._profile.has_separate_labels |= bool(label_keys)
        next_sequences = stores.rows.next_sequence + np.searchsorted(buffered_rows, matched_rows)
        times = np.nan_to_num(records.times[row_indices], nan=-np.inf).tolist()
        row_fingerprints = _select_items(self._fingerprints, row_indices)
        buffered_entries = stores.rows.put_new_entries(row_keys, times, payloads, row_fingerprints)
        matched_entries = stores.rows.pop_entries(label_keys)
        fingerprints = map(
            operator.add,
            [entry.fingerprints for entry in matched_entries],
            _select_items(self._fingerprints, label_indices),
            strict=True,
        )
        self._put_learned_labels(label_keys, label_indices, list(fingerprints), FROM_LABEL_RECORD)
        builder = JoinResultBuilder.from_rows(indices, records.labels.take(indices).to_list())
        builder.link_entries(
            dict(zip(buffered_rows.tolist(), buffered_entries, strict=True)),
            dict(zip(matched_rows.tolist(), matched_entries, strict=True)),
            arrival_rows.tolist(),
            list(
                map(
                    stores.sampler.record_match,
                    matched_entries,
                    next_sequences.tolist(),
                    strict=True,
                )
            ),
        )
        return builder

    def _are_new_keys(self, keys: list[str]) -> bool:
        stores = self._stores
        return (
            not (stores.deferred_labels or stores.expired_rows)
            and not (stores.scheduled_rows or stores.provisional_labels)
            # A pending label can also name a row by its position.
            and (not stores.labels or bool(self._records.has_id.all()))
            and not any(map(stores.labels.entries.__contains__, keys))
            and len(set(keys)) == len(keys)
            and not any(map(stores.rows.entries.__contains__, keys))
            and not any(map(stores.learned_labels.entries.__contains__, keys))
        )

    def _put_learned_labels(
        self, keys: list[str], indices: Int64Array, fingerprints: list[bytes], tag: int
    ) -> None:
        labels = self._records.labels
        encoded_labels = Column(labels.codes[indices], list(map(encode_value, labels.values)))
        self._stores.put_new_learned_labels(keys, encoded_labels.to_list(), fingerprints, tag)


def _select_items[Item](items: Sequence[Item], indices: Int64Array) -> list[Item]:
    return list(map(items.__getitem__, indices.tolist()))
