"""The rows of the report's feature importance table."""

from dataclasses import dataclass

from gradcast.evaluation.importance import compute_importance_share
from gradcast.evaluation.statistics import PairedTestResult
from gradcast.evaluation.summary import FeatureImportance
from gradcast.native.types import Float64Array
from gradcast.report.plot import Axis, compute_bin_means

_MAX_COLUMN_COUNT = 60  # the others are in results.json only
_MAX_TIME_BINS = 12


@dataclass(frozen=True)
class ImportanceRow:
    name: str | None  # None for the columns that were permuted together
    column_count: int
    increase: PairedTestResult  # as a fraction of the logloss
    share: float | None
    series: Float64Array  # by time bin, on the scale of `increase`


@dataclass(frozen=True)
class ImportanceTable:
    rows: list[ImportanceRow]
    axis: Axis
    series_limit: float
    omitted_column_count: int
    time_range: tuple[str, str]


def create_importance_table(importance: FeatureImportance) -> ImportanceTable:
    columns = [c for index, c in enumerate(importance.columns) if index < _MAX_COLUMN_COUNT or c.name is None]
    rows = [
        ImportanceRow(
            column.name,
            column.column_count,
            column.relative_to(importance.logloss),
            compute_importance_share(importance, column),
            compute_bin_means(column.series or [0], _MAX_TIME_BINS).clip(0) / importance.logloss,
        )
        for column in columns
    ]
    return ImportanceTable(
        rows=rows,
        axis=Axis.fit_intervals([row.increase for row in rows]),
        series_limit=max(0.01, *(row.series.max() for row in rows)),  # at least 1%, so that noise looks flat
        omitted_column_count=len(importance.columns) - len(columns),
        time_range=(importance.starts[0], importance.starts[-1]),
    )
