"""The journal: one record per period, with the digest that identifies its rows and the statistics for the gate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, Self

import polars as pl
from pydantic import Field, InstanceOf, TypeAdapter

from gradcast.logs import RawPeriod
from gradcast.store.profile import REFERENCE_PERIOD_COUNT, NamedSketch, PeriodProfile
from gradcast.store.sketch import PeriodSketch, summarize_period

METRIC_NAMES = ("logloss", "auc", "normalized_entropy", "calibration")
# Twice the reference periods, so that the journal up to a backtest's replay checkpoint still has all of its own.
_STORED_SKETCH_COUNT = 2 * REFERENCE_PERIOD_COUNT


class ColumnStatistics(NamedTuple):
    """One column in one period. `PeriodProfile` defines the last two, which are None if they cannot be computed."""

    missing_share: float
    unknown_share: float | None
    drift: float | None


@dataclass(frozen=True)
class PeriodRecord:
    """Summary of one period's rows. The aliases are the stored keys, in the journal and in the catalog.

    The metrics are those of the model that was served in the period, before it trained on these rows.
    """

    period_number: Annotated[int, Field(alias="number")]
    row_count: Annotated[int, Field(alias="rows")] = 0
    positive_count: Annotated[int, Field(alias="positives")] = 0
    digest: Annotated[int, Field(alias="digest")] = 0
    columns: Annotated[tuple[str, ...], Field(alias="columns")] = ()  # those with at least one non-null value
    non_null_counts: Annotated[tuple[int, ...], Field(alias="filled")] = ()  # one for each of `columns`
    # Digests of other inputs for this period that were already processed, and are ignored if they are passed again.
    processed_digests: Annotated[tuple[int, ...], Field(alias="seen")] = ()
    override: Annotated[Literal["accepted", "skipped"] | None, Field(alias="ruling")] = None  # by --accept or --skip
    logloss: Annotated[float | None, Field(alias="logloss")] = None
    auc: Annotated[float | None, Field(alias="auc")] = None
    normalized_entropy: Annotated[float | None, Field(alias="normalized_entropy")] = None
    calibration: Annotated[float | None, Field(alias="calibration")] = None
    # With --label-time only. A learned record's `positive_count` is then that at the end of its own period.
    known_positive_count: Annotated[int | None, Field(alias="known_positives")] = None
    # The daily job sets these three. The digests cover the labels that the model has: all, and those in their period.
    label_digest: Annotated[int | None, Field(alias="label_digest")] = None
    own_label_digest: Annotated[int | None, Field(alias="own_label_digest")] = None
    closing_period_number: Annotated[int | None, Field(alias="closing")] = None  # its window closes at that one's end
    # The catalog stores neither of these: `append_record` computes them. Only the latest periods keep their sketch.
    sketch: Annotated[InstanceOf[PeriodSketch] | None, Field(exclude=True)] = field(default=None, compare=False)
    profile: Annotated[InstanceOf[PeriodProfile] | None, Field(exclude=True)] = field(default=None, compare=False)

    @classmethod
    def from_period(cls, raw: RawPeriod) -> Self:
        fingerprint, sketch = summarize_period(raw)
        counts = fingerprint.non_null_counts
        positives = int((raw.labels > 0).sum())
        record = cls(raw.period_number, len(raw), positives, fingerprint.digest, tuple(counts), tuple(counts.values()))
        return replace(record, sketch=sketch, known_positive_count=None if raw.label_timestamps is None else positives)

    def with_metrics(self, metrics: Mapping[str, Any]) -> Self:
        """Return a copy with the METRIC_NAMES entries of `metrics`; absent ones are None."""
        return replace(self, **{name: metrics.get(name) for name in METRIC_NAMES})  # type: ignore[arg-type]

    def as_skipped(self) -> Self:
        """Return the empty record that replaces this one under --skip, and marks its rows as processed."""
        digests = (*self.processed_digests, self.digest) if self.row_count else self.processed_digests
        return type(self)(self.period_number, processed_digests=digests, override="skipped")

    @property
    def fill_rates(self) -> dict[str, float]:
        """The fraction of non-null values in each column."""
        return {name: count / self.row_count for name, count in zip(self.columns, self.non_null_counts, strict=True)}

    @property
    def column_statistics(self) -> dict[str, ColumnStatistics]:
        """The statistics of each column that has values. A format 1 record has only the missing shares."""
        unknown_shares = drifts = [None] * len(self.columns)
        if self.profile:
            unknown_shares, drifts = (
                [None if math.isnan(value) else value for value in values.tolist()]
                for values in (self.profile.unknown_shares, self.profile.drifts)
            )
        rows = zip(self.fill_rates.items(), unknown_shares, drifts, strict=True)
        return {name: ColumnStatistics(1 - rate, unknown_share, drift) for (name, rate), unknown_share, drift in rows}

    @property
    def is_implicitly_empty(self) -> bool:
        """Whether the period has no rows although the user has neither skipped nor accepted it."""
        return not self.row_count and not self.override


_JOURNAL_ADAPTER = TypeAdapter(list[PeriodRecord])
_STORED_SCHEMA = pl.Schema(
    {"number": pl.Int64(), "rows": pl.Int64(), "positives": pl.Int64(), "digest": pl.UInt64()}
    | {"columns": pl.List(pl.String), "filled": pl.List(pl.Int64), "seen": pl.List(pl.UInt64), "ruling": pl.String()}
    | dict.fromkeys(METRIC_NAMES, pl.Float64())
    | {"known_positives": pl.Int64(), "label_digest": pl.UInt64(), "own_label_digest": pl.UInt64()}
    | {"closing": pl.Int64()}
)


def list_lineage(journal: Sequence[PeriodRecord]) -> list[tuple[int, ...]]:
    """Return, for each period, its number and the digests of what only a replay can change."""

    def list_label_digests(record: PeriodRecord) -> list[int]:
        is_closed = (number := record.closing_period_number) is not None and number <= journal[-1].period_number
        digests = record.own_label_digest, record.label_digest if is_closed else None
        return [digest for digest in digests if digest is not None]

    return [(record.period_number, record.digest, *list_label_digests(record)) for record in journal]


def journal_to_table(journal: Sequence[PeriodRecord]) -> pl.DataFrame:
    rows = _JOURNAL_ADAPTER.dump_python(list(journal), by_alias=True)
    values = {key: [row[key] for row in rows] for key in _STORED_SCHEMA}
    values["sketch"] = [record.sketch and record.sketch.to_bytes() for record in journal]
    values["profile"] = [record.profile and record.profile.to_bytes() for record in journal]
    return pl.DataFrame(values, schema={**_STORED_SCHEMA, "sketch": pl.Binary(), "profile": pl.Binary()})


def journal_from_table(table: pl.DataFrame) -> list[PeriodRecord]:
    rows = table.to_dicts()
    for row in rows:
        row["sketch"] = row["sketch"] and PeriodSketch.from_bytes(row["sketch"])
        row["profile"] = row["profile"] and PeriodProfile.from_bytes(row["profile"])
    return _JOURNAL_ADAPTER.validate_python(rows)


def append_record(journal: list[PeriodRecord], record: PeriodRecord, raw: RawPeriod) -> None:
    """Append `record`, whose rows are `raw`, with its profile, and remove the sketch that is no longer needed."""
    sketch = (record.sketch or summarize_period(raw, record.columns)[1]) if record.row_count else None
    if sketch:
        nonempty_indices = (index for index in reversed(range(len(journal))) if journal[index].row_count)
        indices = list(islice(nonempty_indices, _STORED_SKETCH_COUNT))
        recent = [journal[index] for index in reversed(indices[:REFERENCE_PERIOD_COUNT])]
        references = [NamedSketch(past.columns, past.sketch) for past in recent if past.sketch]
        profile = PeriodProfile.from_sketches(NamedSketch(record.columns, sketch), references)
        record = replace(record, sketch=sketch, profile=profile)
        if len(indices) == _STORED_SKETCH_COUNT:
            journal[indices[-1]] = replace(journal[indices[-1]], sketch=None)
    journal.append(record)
