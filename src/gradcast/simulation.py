"""Simulate click logs whose true probabilities are known."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any, Literal, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradcast.engine.objective import logistic
from gradcast.errors import InputError

Drift = Literal["none", "gradual", "weekly", "abrupt", "churn"]
Shape = Literal["small", "criteo"]

FIRST_DAY = date(2024, 1, 1)  # a Monday
# Field name → cardinality.
_SMALL_FIELDS = {"user": 2000, "item": 300, "site": 40, "device": 8, "slot": 4}
_CRITEO_NUMERIC = {f"integer_feature_{i}": int(size) for i, size in enumerate(np.geomspace(20, 2000, 13), 1)}
_CRITEO_CATEGORICAL = {f"categorical_feature_{i}": int(size) for i, size in enumerate(np.geomspace(4, 3e6, 26), 1)}
_LOGIT_STD = 1.1  # standard deviation of the first-order effects' sum over all fields
_CORRELATION = 0.95  # gradual drift: an effect's correlation with its value on the previous day
_ITEM_LIFETIME = 3  # churn: in days
_EMBEDDING_DIM = 4
_MAX_DELAY = 365  # in days


def simulate(**options: Any) -> pl.DataFrame:
    """Simulate a click log with one period per day.

    The logit is the sum of one effect per id and an interaction of the first two fields. Ids follow Zipf's law.

    Args:
        **options: Any of these:
            drift: The effects are constant ("none"), follow an AR(1) process ("gradual", the default), depend on
                the weekday ("weekly") or are resampled halfway ("abrupt"). With "churn", each id of the second
                field decays for three days and is then replaced.
            periods: Number of days; 60 by default.
            rows: Rows per day; 5,000 by default.
            shape: "small" (5 fields, the default) or "criteo" (39 fields).
            label_rate: Positive rate on the first day; 0.25 by default.
            truth: Add the column `true_p`, each row's true probability.
            seed: Random seed; 0 by default.
            max_delay: Make half of the positives known 1 to this many days late, and add the columns `label_time`
                and `row_id`. 0 by default.

    Returns:
        The columns `time`, `label` and one per field.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(drift="weekly", periods=4, rows=200)
        >>> len(log), log.columns
        (800, ['time', 'label', 'user', 'item', 'site', 'device', 'slot'])
    """
    return pl.concat(simulate_periods(**options))


def simulate_periods(
    drift: Drift = "gradual",
    periods: int = 60,
    rows: int = 5000,
    shape: Shape = "small",
    label_rate: float = 0.25,
    truth: bool = False,
    seed: int = 0,
    max_delay: int = 0,
) -> Iterator[pl.DataFrame]:
    """Validate the options of `simulate`, and return a lazy iterator of one table per day."""
    for name, value, allowed in (("drift", drift, get_args(Drift)), ("shape", shape, get_args(Shape))):
        if value not in allowed:
            raise InputError(f'--{name} is "{value}"; expected one of {", ".join(allowed)}')
    if periods < 1 or rows < 1 or seed < 0 or not 0 < label_rate < 1:
        raise InputError("expected --periods ≥ 1, --rows ≥ 1, --seed ≥ 0 and a --label-rate in (0, 1)")
    if not 0 <= max_delay <= _MAX_DELAY:
        raise InputError(f"--max-delay is {max_delay}; expected 0 to {_MAX_DELAY} days")
    cardinalities = _SMALL_FIELDS if shape == "small" else _CRITEO_NUMERIC | _CRITEO_CATEGORICAL
    tables = _generate_periods(drift, periods, rows, cardinalities, label_rate, np.random.default_rng(seed))
    if max_delay:
        tables = _add_label_times(tables, max_delay, np.random.default_rng([seed, 1]))  # the rows stay the same
    return tables if truth else (table.drop("true_p") for table in tables)


def _add_label_times(
    tables: Iterator[pl.DataFrame], max_delay: int, rng: np.random.Generator
) -> Iterator[pl.DataFrame]:
    for day, table in enumerate(tables):
        row_count = len(table)
        delays = rng.integers(1, max_delay + 1, row_count) * (rng.random(row_count) < 0.5)
        label_times = pl.col("time") + pl.duration(days=pl.lit(pl.Series(delays)))
        row_ids = pl.Series(np.arange(day * row_count, (day + 1) * row_count))
        yield table.with_columns(label_time=pl.when(pl.col("label") == 1).then(label_times), row_id=row_ids)


def _generate_periods(
    drift: Drift, day_count: int, row_count: int, fields: dict[str, int], label_rate: float, rng: np.random.Generator
) -> Iterator[pl.DataFrame]:
    sizes = list(fields.values())

    def sample_effects() -> list[NDArray[np.float32]]:
        return [rng.standard_normal(size, np.float32) * (_LOGIT_STD / len(sizes) ** 0.5) for size in sizes]

    effects = sample_effects()
    weekday_effects = [sample_effects() for _ in range(7)] if drift == "weekly" else []
    embeddings = [rng.normal(0, 0.5, (size, _EMBEDDING_DIM)) for size in sizes[:2]]
    bias = None
    for day in range(day_count):
        if drift == "gradual":
            pairs = zip(effects, sample_effects(), strict=True)
            effects = [_CORRELATION * effect + (1 - _CORRELATION**2) ** 0.5 * noise for effect, noise in pairs]
        elif drift == "abrupt" and day == day_count // 2:
            effects = sample_effects()
        day_effects: list[NDArray[Any]] = effects
        if drift == "weekly":
            day_effects = [0.7 * (a + b) for a, b in zip(effects, weekday_effects[day % 7], strict=True)]
        ids = [((size + 1) ** rng.random(row_count)).astype(np.int64) - 1 for size in sizes]
        logits = (embeddings[0][ids[0]] * embeddings[1][ids[1]]).sum(axis=1)
        if drift == "churn":
            generation, age = np.divmod(day + np.arange(sizes[1]), _ITEM_LIFETIME)
            effects[1] = np.where(age == 0, sample_effects()[1], effects[1])
            logits += 0.5 * (1 - age[ids[1]])
        logits += sum(map(np.take, day_effects, ids))
        if drift == "churn":
            ids[1] += generation[ids[1]] * sizes[1]
        bias = _calibrate_bias(label_rate, logits[:100_000]) if bias is None else bias
        probabilities = logistic(logits + bias)
        columns: dict[str, Any] = {"label": (rng.random(row_count) < probabilities).astype(np.int8)}
        for name, field_ids in zip(fields, ids, strict=True):
            columns[name] = _format_as_hex(field_ids) if name in _CRITEO_CATEGORICAL else field_ids
        table = pl.DataFrame(columns | {"true_p": probabilities})
        yield table.select(pl.lit(FIRST_DAY + timedelta(day)).alias("time"), pl.all())


def _calibrate_bias(label_rate: float, logits: NDArray[Any]) -> float:
    """Return the bias at which the mean probability is `label_rate`."""
    from scipy.optimize import brentq

    return float(brentq(lambda bias: np.mean(logistic(logits + bias)) - label_rate, -50, 50))


def _format_as_hex(ids: NDArray[np.int64]) -> pl.Series:
    """Return eight hex digits per id, as in Criteo's logs. The odd multiplier keeps distinct ids distinct."""
    digits = ((ids + 1) * 2654435761).astype(">u4").tobytes().hex().encode()
    return pl.Series(np.frombuffer(digits, "S8")).cast(pl.String)
