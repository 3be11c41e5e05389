"""The public logs that quality is measured on. Only flights ships with gradcast."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl

from gradcast import Settings
from gradcast.logs import Log

LOG_OPTIONS = {
    "ebnerd": {"time": "time", "label": "click", "warmup": 5},
    "retail": {"time": "time", "label": "returned", "warmup": 16, "period": "1w", "ignore": ["outcome_time"]},
    "bank": {"time": "date", "label": "subscribed", "warmup": 10, "period": "1mo"},
    "kuairand": {"time": "date", "label": "click", "warmup": 6},
    "movietweetings": {"time": "time", "label": "liked", "warmup": 60},
    "flights": {"time": "date", "label": "late", "warmup": 60},
    "globo": {"time": "time", "label": "click", "warmup": 24, "period": "4h"},
}


def find_logs(directory: Path | None) -> dict[str, Path]:
    """Return the path of flights, and of each other log that is in `directory` as NAME.parquet."""
    paths = {name: directory / f"{name}.parquet" for name in LOG_OPTIONS} if directory else {}
    paths["flights"] = Path(str(files("gradcast") / "data" / "flights.parquet"))
    return {name: path for name, path in paths.items() if path.exists()}


def read_periods(data, options) -> list[tuple[pl.DataFrame, np.ndarray]]:
    """Return each period's feature columns and labels, split as gradcast splits them, for the peers."""
    with Log(data, Settings.resolve(**options)) as log:
        return [(raw.columns, raw.labels) for raw in log.iter_periods()]


def compute_logloss(labels: np.ndarray, p: np.ndarray) -> float:
    p = np.clip(p, 1e-7, 1 - 1e-7)
    return float(-np.mean(np.where(labels > 0, np.log(p), np.log1p(-p))))
