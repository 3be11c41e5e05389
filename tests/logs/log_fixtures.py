"""Reads a log in one call, and snapshots it in a form that does not depend on the input format."""

import math
from pathlib import Path

import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs import Log

LOG_OPTIONS = {"time": "time", "label": "click"}


def open_log(data, **options):
    return Log(data, Settings.resolve(**LOG_OPTIONS | options))


def read_periods(data, **options):
    with open_log(data, **options) as log:
        return list(log.iter_periods())


def read_column(data, name, **options):
    return [value for period in read_periods(data, **options) for value in period.columns[name].to_list()]


def get_error_message(data, **options):
    with pytest.raises(InputError) as error_info:
        read_periods(data, **options)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def write_text(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def canonicalize_cell(value):
    """Return a cell as the feature encoder sees it: 2, "2" and 2.0 are the same id, but "007" differs from 7."""
    if isinstance(value, list):
        return [canonicalize_cell(item) for item in value]
    if isinstance(value, dict):
        return canonicalize_cell(value["id"]), value["value"]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(value).strip().removesuffix(".0") or None


def read_snapshot(data, **options):
    return [
        {
            "period_number": period.period_number,
            "labels": period.labels.tolist(),
            "period_fraction": period.period_fraction.tolist(),
            "weights": None if period.sample_weights is None else period.sample_weights.tolist(),
            "columns": {values.name: canonicalize_cell(values.to_list()) for values in period.columns},
            "segments": period.segments.to_dict(as_series=False),
        }
        for period in read_periods(data, **options)
    ]
