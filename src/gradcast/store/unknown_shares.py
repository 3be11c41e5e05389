"""Record the share of each column's values that the model did not know when it scored a period."""

import math
from dataclasses import replace

import numpy as np

from gradcast.distributed.runtime import is_distributed
from gradcast.errors import InputError
from gradcast.features import FeatureEncoder
from gradcast.features.lookup import RowLookup
from gradcast.logs import RawPeriod
from gradcast.store.journal import PeriodRecord

MAX_SAMPLE_ROWS = 8192
MAX_BACKTEST_PERIODS = 60  # a backtest measures only its last periods, so that the cost is bounded


def measure_unknown_shares(encoder: FeatureEncoder, raw: RawPeriod) -> dict[str, float]:
    """Return the out-of-vocabulary share of each column's non-missing cells. `encoder` must not have added `raw`."""
    if not encoder.fields or not raw.features.columns or not len(raw) or is_distributed():
        return {}
    stride = math.ceil(len(raw) / MAX_SAMPLE_ROWS)
    sample = (raw.features.select_rows(np.arange(0, len(raw), stride)) if stride > 1 else raw.features).decode()
    lookup = RowLookup(encoder.schema, encoder.period_count + len(encoder.pending_periods))  # with its own counter
    lookup.cell_counter.start_counting()
    try:
        lookup.encode_rows(sample, len(sample), encoder.vocabulary, encoder.settings)
    except InputError:  # training reports it, with the row's index in the whole period
        return {}
    return {
        name: counts.unknown_count / value_count
        for name, counts in lookup.cell_counter.get_column_counts().items()
        if (value_count := counts.cell_count - counts.missing_count)
    }


def record_unknown_shares(journal: list[PeriodRecord], shares: dict[str, float]) -> None:
    """Store the result of `measure_unknown_shares` in the last record of `journal`."""
    record = journal[-1]
    if record.profile:
        unknown_shares = np.array([shares.get(name, np.nan) for name in record.columns], np.float32)
        journal[-1] = replace(record, profile=replace(record.profile, unknown_shares=unknown_shares))
