"""Identify the files that a period's rows came from, to tell a restatement from an unchanged file read again."""

from pathlib import Path

import xxhash

from gradcast.logs import Log


def compute_source_key(log: Log, period_number: int) -> str:
    """Return a hash of the locations that have rows of the period. All in-memory tables count as one location."""
    locations = {_resolve_location(source.name) for source in log.sources if period_number in source.row_counts}
    return xxhash.xxh3_64_hexdigest(repr(sorted(locations)).encode())


def _resolve_location(source_name: str) -> str:
    if "://" in source_name:
        return source_name.partition("?")[0]  # the query of a signed URL differs on each run
    return str(Path(source_name).resolve()) if Path(source_name).exists() else ""
