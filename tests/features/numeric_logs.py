"""Simulated logs in which one numeric column determines the label's probability."""

import numpy as np
import polars as pl
from scipy.special import expit, ndtr

EPOCH = 1_700_000_000
# Name → the column's values, given a standard normal `z` that determines the label, and the day.
COLUMNS = {
    "latitude": lambda z, day: 40.7 + 0.05 * z,
    "view_count": lambda z, day: np.exp(14 + 2 * z).astype(np.int64),
    "small_count": lambda z, day: np.exp(3 + 1.5 * z).astype(np.int64),
    "cents_as_text": lambda z, day: np.exp(7 + z).astype(np.int64).astype(str),
    "epoch_time": lambda z, day: EPOCH + 600 * z,
    "datetime": lambda z, day: (1000 * (EPOCH + 10**6 * z)).astype("datetime64[ms]"),
    "growing_time": lambda z, day: (EPOCH + 86_400 * (day + ndtr(z))).astype(np.int64),
    "growing_counter": lambda z, day: (10**6 * (day + 3 + z)).astype(np.int64),
    "probability_near_1": lambda z, day: 1 - np.exp(-20 + 2 * z),
}


def create_log(name, day_count=9, rows_per_day=1000, dimension=32, seed=0):
    """Return the columns day, y, site, x and true_p. `name` is in COLUMNS, or "vector": a new one in each row."""
    rng = np.random.default_rng(seed)
    row_count = day_count * rows_per_day
    day, z = np.arange(row_count) // rows_per_day, rng.standard_normal(row_count)
    if name == "vector":
        vectors, direction = rng.standard_normal((row_count, dimension)), rng.standard_normal(dimension)
        z = vectors @ direction / np.linalg.norm(direction)
        values = pl.Series(0.2 + 0.01 * vectors).arr.to_list()
    else:
        values = COLUMNS[name](z, day)
    true_p = expit(1.3 * z - 1)
    labels = (rng.random(row_count) < true_p).astype(np.int8)
    return pl.DataFrame(
        {"day": day, "y": labels, "site": rng.choice(list("abcd"), row_count), "x": values, "true_p": true_p}
    )
