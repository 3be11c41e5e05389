"""The current labels of stored rows: the earlier of each row's label times in the log and in the feed."""

from dataclasses import replace

import numpy as np

from gradcast.daily.feed import ConversionFeed
from gradcast.daily.row_matching import match_hashes
from gradcast.logs import NO_LABEL_TIME, RawPeriod
from gradcast.native.types import Int64Array, UInt64Array
from gradcast.store.conversions import FEED_KEY, PeriodLabels, StoredFeed, read_label_file
from gradcast.store.directory import ModelDirectory
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.journal import PeriodRecord


class StoredLabels:
    """Joins a directory's rows with its files under `labels/`."""

    def __init__(self, directory: ModelDirectory) -> None:
        self._directory = directory
        settings = directory.catalog.head_version.log_settings
        self.feed = ConversionFeed(StoredFeed(**read_label_file(directory, FEED_KEY) or {}), settings)

    def read_rows(self, record: PeriodRecord) -> RawPeriod:
        """Read a period's rows with every conversion that has been delivered, whatever its date."""
        raw = self._directory.read_rows(record)
        return raw if raw.label_timestamps is None else self.join_labels(raw, Fingerprint.from_period(raw).row_hashes)

    def join_labels(self, raw: RawPeriod, row_hashes: UInt64Array) -> RawPeriod:
        delivered = read_delivered_labels(self._directory, raw, row_hashes)
        label_timestamps = self.feed.match_rows(raw)
        sources, targets = match_hashes(delivered.row_hashes, row_hashes)
        label_timestamps[targets] = np.minimum(label_timestamps[targets], delivered.label_timestamps[sources])
        return replace_labels(raw, label_timestamps)


def read_delivered_labels(directory: ModelDirectory, raw: RawPeriod, row_hashes: UInt64Array) -> PeriodLabels:
    """Return the positives of stored rows as the log last gave them, without those of feeds."""
    state = read_label_file(directory, raw.period_number)
    return PeriodLabels(**state) if state else PeriodLabels.from_period(raw, row_hashes)


def replace_labels(raw: RawPeriod, label_timestamps: Int64Array) -> RawPeriod:
    labels = (label_timestamps != NO_LABEL_TIME).astype(np.float32)
    return replace(raw, labels=labels, label_timestamps=label_timestamps)
