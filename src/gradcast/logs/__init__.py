"""Reads files and tables into periods of rows, in time order, with one period in memory at a time.

A row passes through these modules, in order:

    discovery          paths, globs, URLs and tables → sources, using file_filters and table_formats
    sources, readers/  source → chunks of rows
    period_assignment  row → period number, using time/, or file_periods and path_times
    labels, columns    label, sample weight, baseline and feature columns, using label_times and row_ids
    partitioning       chunk → table sorted by period
    aggregation        counts of positives and impressions → single rows
    buffering          caches or spills the sorted chunks
    log                checks for outliers, and yields one RawPeriod per period, which `gradcast.features` encodes

`rows` is the shorter path for unlabeled rows to predict, `label_feed` reads feeds of conversions, and `writer` writes
CSV and Parquet files.
"""

from gradcast.logs.log import Log, SourceSummary
from gradcast.logs.period import NO_LABEL_TIME, RawPeriod
from gradcast.logs.rows import read_rows
from gradcast.logs.sources import Data
from gradcast.logs.time.calendar import Calendar

__all__ = ["NO_LABEL_TIME", "Calendar", "Data", "Log", "RawPeriod", "SourceSummary", "read_rows"]
