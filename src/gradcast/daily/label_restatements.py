"""Take the label times from rows that are delivered again. A period's digest does not cover them."""

import logging
from collections.abc import Callable

import numpy as np

from gradcast.daily.ingest import PeriodIngestor
from gradcast.daily.row_matching import match_hashes
from gradcast.daily.stored_labels import read_delivered_labels
from gradcast.logs import NO_LABEL_TIME, Log, RawPeriod
from gradcast.native.types import BoolArray, UInt64Array
from gradcast.store.conversions import PeriodLabels, read_label_file, unlist_if_missing, write_label_file
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.journal import PeriodRecord

logger = logging.getLogger("gradcast")


def restate_labels(
    ingestor: PeriodIngestor, raw: RawPeriod, record: PeriodRecord, source_key: str, get_latest_time: Callable[[], int]
) -> bool:
    """Store the label times of `raw`, before its rows are merged. Return whether they change the known ones.

    Without `--again replace`, a conversion after `get_latest_time()` is not withdrawn, because the input may be an
    older export. Nor is any if `raw` has no label time at all, because its labels then come from feeds.
    """
    transaction, number = ingestor.transaction, raw.period_number
    row_hashes = Fingerprint.from_period(raw).row_hashes
    delivered = PeriodLabels.from_period(raw, row_hashes)
    is_source_unchanged = ingestor.register_input(number, f"{source_key}/labels", delivered.digest)
    unlist_if_missing(transaction, number)
    known = ingestor.get_record(number)
    if not known or not known.row_count:
        if read_label_file(transaction, number):  # of rows that were dropped or skipped
            write_label_file(transaction, number, delivered)
        return False
    if not ingestor.has_rows(known):
        if known.digest == record.digest and len(delivered) > (known.known_positive_count or 0):
            count_too_late(ingestor, number, len(delivered) - (known.known_positive_count or 0))
        return False
    is_replacement = ingestor.duplicate_mode == "replace"
    is_same_rows = known.digest == record.digest
    if is_same_rows and not ingestor.transaction.has_valid_rows(known):  # `raw` is about to repair the file
        write_label_file(transaction, number, delivered)
        return True
    if is_source_unchanged and is_same_rows and not is_replacement and read_label_file(transaction, number):
        return False
    stored = ingestor.read_rows(known)
    stored_hashes = Fingerprint.from_period(stored).row_hashes
    previous = read_delivered_labels(transaction, stored, stored_hashes)
    is_absent = np.ones(len(previous), bool)
    is_absent[match_hashes(previous.entry_hashes, delivered.entry_hashes)[0]] = False
    is_removed = is_absent & _find_covered(previous.row_hashes, stored_hashes, row_hashes)
    if is_removed.any() and not is_replacement:
        is_removed &= len(delivered) > 0 and previous.label_timestamps <= get_latest_time()
    is_kept = is_absent & ~is_removed
    merged = PeriodLabels(
        np.append(delivered.row_hashes, previous.row_hashes[is_kept]),
        np.append(delivered.label_timestamps, previous.label_timestamps[is_kept]),
    )
    is_changed = merged.digest != previous.digest
    if is_changed or not is_same_rows:
        write_label_file(transaction, number, merged.select(np.ones(len(merged), bool)))
    if is_removed.any():
        logger.info(f"{ingestor.format_periods([number])} changed: {is_removed.sum():,} label times are withdrawn.")
        if (period := ingestor.pending.get(number)) and period.blocked_state == "undone":
            period.blocked_state = None  # the corrected rows that the rollback asked for
    return is_changed


def count_too_late(ingestor: PeriodIngestor, period_number: int, count: int) -> None:
    """Record how many delivered positives the model lacks in a period that no version can learn again."""
    counts = ingestor.transaction.catalog.conversions.too_late_counts
    if count > counts.get(period_number, 0):
        counts[period_number] = count
        name = ingestor.format_periods([period_number])
        logger.warning(f"{count:,} conversions of {name} were delivered too late to be learned; see --retain.")


def _find_covered(hashes: UInt64Array, stored_hashes: UInt64Array, new_hashes: UInt64Array) -> BoolArray:
    """Return whether the new rows include every stored row that has each of `hashes`."""
    is_repeated = np.zeros(len(stored_hashes), bool)
    is_repeated[match_hashes(stored_hashes, new_hashes)[0]] = True
    return np.isin(hashes, new_hashes) & ~np.isin(hashes, stored_hashes[~is_repeated])


def find_latest_label_time(log: Log) -> int:
    """Return the timestamp up to which the log is known to have its conversions."""
    times = (raw.label_timestamps for raw in log.iter_periods() if raw.label_timestamps is not None)
    return max(int(values[values != NO_LABEL_TIME].max(initial=-NO_LABEL_TIME)) for values in times)
