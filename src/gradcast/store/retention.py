"""Which versions can start a replay, and which versions and rows a model directory keeps.

A replay retrains an earlier version on the stored rows of every later period, after one of those periods changed.
"""

from gradcast.store.catalog import (
    Catalog,
    Version,
    compute_journal_digest,
    format_rows_file_name,
    format_scores_file_name,
    get_rows_file_name,
)
from gradcast.store.conversions import is_label_file_needed
from gradcast.store.directory import ModelDirectory
from gradcast.store.journal import PeriodRecord


def count_learned_periods(journal: list[PeriodRecord], version: Version) -> int:
    """Return the length of the prefix of `journal` that ends with the version's last period."""
    last_number = version.last_period_number
    return 0 if last_number is None else sum(record.period_number <= last_number for record in journal)


def find_replay_starts(directory: ModelDirectory, journal: list[PeriodRecord]) -> list[Version]:
    """Return the versions that were trained on a prefix of `journal` and whose later rows are stored, latest first."""
    catalog = directory.catalog
    last_unstored = max((index for index, record in enumerate(journal) if not directory.has_rows(record)), default=-1)
    starts = [
        version
        for version in catalog.versions.values()
        if version.root_number == catalog.head_version.root_number
        and (learned_count := count_learned_periods(journal, version)) > last_unstored
        and version.journal_digest == compute_journal_digest(journal[:learned_count])
    ]
    return sorted(starts, key=lambda start: (count_learned_periods(journal, start), start.number), reverse=True)


def find_first_replayable_period(directory: ModelDirectory, journal: list[PeriodRecord]) -> int:
    """Return the number of the earliest period of a non-empty `journal` whose rows can still be changed."""
    counts = [count_learned_periods(journal, start) for start in find_replay_starts(directory, journal)]
    return journal[0].period_number + min(counts, default=len(journal))


def prune_catalog(directory: ModelDirectory, journal: list[PeriodRecord]) -> None:
    """Keep the last `retain` versions, one to replay from, and the rows that any of them learned after the oldest.

    The replay start precedes the last `retain` periods, and every period in which a kept version differs from the
    head. So each period that a rollback to a kept version undoes can be learned again.

    The served version and the promoted ones are kept too, however old, but they keep no rows.
    """
    catalog = directory.catalog
    kept_numbers = {*sorted(catalog.versions)[-catalog.retain :], catalog.head_version.number}
    changed_numbers = _find_changed_periods(catalog, kept_numbers, journal)
    changed_index = next((i for i, record in enumerate(journal) if record.period_number in changed_numbers), None)
    max_count = min(len(journal) - catalog.retain, len(journal) if changed_index is None else changed_index)
    starts = find_replay_starts(directory, journal)
    early_starts = [start for start in starts if count_learned_periods(journal, start) <= max_count]
    kept_numbers |= {start.number for start in early_starts[:1] or starts[-1:]}
    if all(start.number != 0 for start in starts):
        kept_numbers.discard(0)  # version 0 is useful only as the start of a replay
    recent_versions = [version for number, version in catalog.versions.items() if number in kept_numbers]
    kept_numbers |= {catalog.served_number, *catalog.promoted_numbers}
    # Candidates do not displace the version that `rollback` would restore.
    parent_number = catalog.served_version.parent_number
    if parent_number and any(e.kind == "candidate" and (e.version or 0) > parent_number for e in catalog.events):
        kept_numbers.add(parent_number)
    catalog.versions = {number: version for number, version in catalog.versions.items() if number in kept_numbers}
    root_numbers = {version.root_number for version in catalog.versions.values()}
    catalog.scheduled_changes = [change for change in catalog.scheduled_changes if change.root_number in root_numbers]
    _prune_period_files(catalog, journal, recent_versions)


def _find_changed_periods(catalog: Catalog, version_numbers: set[int], journal: list[PeriodRecord]) -> set[int]:
    """Return the periods that are pending, or whose rows in one of the versions differ from those in `journal`."""
    served_digests = {record.period_number: record.digest for record in journal}
    replay_periods = catalog.conversions.replay_periods
    replayed_numbers = {replay_periods[number] for number in version_numbers & replay_periods.keys()}
    return (
        catalog.pending.keys()
        | replayed_numbers
        | {
            period_number
            for version in map(catalog.versions.__getitem__, version_numbers)
            if version.root_number == catalog.head_version.root_number
            for period_number, digest in version.period_digests.items()
            if served_digests.get(period_number) != digest
        }
    )


def _prune_period_files(catalog: Catalog, journal: list[PeriodRecord], versions: list[Version]) -> None:
    """Remove the rows, scores and digests of the periods that each of `versions` has learned."""
    last_numbers = [version.last_period_number for version in versions if version.last_period_number is not None]
    oldest_number = min(last_numbers) if len(last_numbers) == len(versions) else float("-inf")
    oldest_number -= catalog.head_version.open_period_count  # its open periods still take conversions
    records = [record for record in journal if record.period_number > oldest_number]
    records += [period.record for period in catalog.pending.values()]
    open_numbers = {record.period_number for record in records}
    kept_files = set(map(get_rows_file_name, records))
    for version in catalog.versions.values():
        digests = {number: digest for number, digest in version.period_digests.items() if number > oldest_number}
        version.period_digests = digests
        open_numbers.update(digests)
        kept_files.update(map(format_rows_file_name, digests, digests.values()), [version.file_name])
    kept_files.update(map(format_scores_file_name, open_numbers))
    if catalog.candidate_number is not None or catalog.pending:
        kept_files.update(filter(None, map(catalog.get_baseline_file_name, open_numbers)))
    kept_files.update(name for name in catalog.checksums if is_label_file_needed(name, open_numbers))
    catalog.checksums = {name: checksum for name, checksum in catalog.checksums.items() if name in kept_files}
    catalog.source_digests = {number: keys for number, keys in catalog.source_digests.items() if number in open_numbers}
