"""Store the `baseline` column of the periods on which a candidate is evaluated. Stored rows do not include it."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gradcast.daily.row_matching import match_hashes
from gradcast.errors import InputError
from gradcast.logs import Data, Log, RawPeriod
from gradcast.native.types import Float64Array, UInt64Array
from gradcast.store.catalog import format_baseline_file_name
from gradcast.store.directory import ModelDirectory, Transaction
from gradcast.store.fingerprint import Fingerprint

logger = logging.getLogger("gradcast")


@dataclass(frozen=True)
class BaselinePredictions:
    """The logged predictions for a period's rows. The field names are the keys of a baseline file."""

    impression_hashes: UInt64Array  # (row_count,)
    probabilities: Float64Array  # (row_count,); NaN where none was logged

    @classmethod
    def read(cls, directory: ModelDirectory, period_number: int) -> Self | None:
        file_name = directory.catalog.get_baseline_file_name(period_number)
        state = directory.read_file(file_name) if file_name else None
        return cls(**state) if state else None

    def align_to(self, hashes: UInt64Array) -> Float64Array:
        """Return the prediction for each of the impression `hashes`, or NaN."""
        stored_indices, indices = match_hashes(self.impression_hashes, hashes)
        probabilities = np.full(len(hashes), np.nan)
        probabilities[indices] = self.probabilities[stored_indices]
        return probabilities

    def merge(self, newer: "BaselinePredictions") -> Self:
        """Add the rows of `newer`, which replace those that they repeat. The result is independent of row order."""
        repeated_indices, _ = match_hashes(self.impression_hashes, newer.impression_hashes)
        hashes = np.concatenate([np.delete(self.impression_hashes, repeated_indices), newer.impression_hashes])
        probabilities = np.concatenate([np.delete(self.probabilities, repeated_indices), newer.probabilities])
        order = np.argsort(hashes, kind="stable")
        return type(self)(hashes[order], probabilities[order])


def store_baseline(transaction: Transaction, data: Data, log: Log, column: str) -> None:
    """Read `column` of `data`, which `log` was opened on, for the pending periods after the served version."""
    ignore = tuple(name for name in log.settings.ignore if name != column)
    settings = log.settings.replace(baseline=column, ignore=ignore)
    catalog = transaction.catalog
    if not catalog.served_version.is_trained:
        return
    first_number = (catalog.served_version.last_period_number or 0) + 1
    numbers = {number: number for number in catalog.pending if number >= first_number}
    if not numbers:
        return
    row_counts = {number: period.record.row_count for number, period in catalog.pending.items()}
    try:
        with Log(data, settings, log.first_period_number, row_counts, lambda _: set(numbers)) as baseline_log:
            for raw in filter(len, baseline_log.iter_periods()):
                if (number := _find_pending_number(transaction, raw, log)) in numbers:
                    _store_period(transaction, replace(raw, period_number=number))
    except InputError as error:
        logger.warning("The candidate is not compared with --baseline on these rows: %s", error)


def _find_pending_number(transaction: Transaction, raw: RawPeriod, log: Log) -> int:
    """With `period="file"`, a file's position in the input may differ from its period: match its impressions."""
    if log.settings.period != "file":
        return raw.period_number
    fingerprint = Fingerprint.from_period(log.transform_period(raw) if log.transform_period else raw)
    pending = transaction.catalog.pending
    return next((number for number, period in pending.items() if period.record.digest == fingerprint.digest), -1)


def _store_period(transaction: Transaction, raw: RawPeriod) -> None:
    assert raw.baseline is not None
    empty = BaselinePredictions(np.zeros(0, np.uint64), np.zeros(0))
    delivered = BaselinePredictions(Fingerprint.from_period(raw).impression_hashes, raw.baseline)
    merged = (BaselinePredictions.read(transaction, raw.period_number) or empty).merge(delivered)
    digest = int((merged.impression_hashes * (merged.probabilities.view(np.uint64) | np.uint64(1))).sum())
    file_name = format_baseline_file_name(raw.period_number, digest)
    if (old_name := transaction.catalog.get_baseline_file_name(raw.period_number)) != file_name:
        transaction.catalog.checksums.pop(old_name or "", None)
        transaction.write_file(file_name, vars(merged))
