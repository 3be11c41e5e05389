"""Simulated logs whose columns are mostly numeric, with interactions, missing values and drift."""

import numpy as np
import polars as pl
from scipy.special import expit

OPTIONS = {"time": "day", "label": "label", "period": "number", "warmup": 8}
DAY_COUNT, ROWS_PER_DAY = 24, 5000


def simulate_fraud(rng, days):
    """Threshold rules on amounts, distances and counts, as in payment fraud. One rule starts halfway."""
    row_count = len(days)
    usual_amount = rng.lognormal(8, 0.7, row_count)
    amount = (usual_amount * rng.lognormal(0.01 * days, 0.8)).astype(int)  # in cents, with inflation
    distance, account_age = rng.exponential(40, row_count), rng.integers(0, 2000, row_count)
    attempts, hour = rng.poisson(1.5, row_count), rng.uniform(0, 24, row_count)
    merchant = (400 ** rng.random(row_count)).astype(int)
    is_distance_missing = rng.random(row_count) < 0.2
    logits = -3 + rng.normal(0, 0.5, 400)[merchant] + 0.8 * is_distance_missing
    logits += 2 * (amount > 2.5 * usual_amount) * (account_age < 700) + 1.5 * (distance > 60) * (hour < 6)
    logits += 0.5 * attempts * (amount < 2000) + 1.5 * (days >= DAY_COUNT // 2) * (hour > 20) * (attempts > 1)
    columns = {"amount": amount, "usual_amount": usual_amount, "account_age": account_age, "attempts": attempts}
    columns |= {"distance": np.where(is_distance_missing, np.nan, distance), "hour": hour}
    return logits, columns | {"merchant": np.char.add("m", merchant.astype(str))}


def simulate_sensors(rng, days):
    """A random two-layer network of 12 correlated readings, plus 8 noise columns. A tenth of the cells are missing."""
    readings = rng.normal(size=(len(days), 20)) @ (np.eye(20) + rng.normal(0, 0.15, (20, 20)))
    readings += np.outer(days / DAY_COUNT, rng.normal(0, 0.5, 20))
    weights = rng.normal(size=(12, 16)) * (rng.random((12, 16)) < 0.25)
    logits = np.abs(readings[:, :12] @ weights + rng.normal(size=16)) @ rng.normal(size=16)
    readings[rng.random(readings.shape) < 0.1] = np.nan
    columns = {f"sensor_{index}": values for index, values in enumerate(readings.T)}
    return 2 * (logits - logits.mean()) / logits.std() - 1.5, columns


def simulate_delivery(rng, days):
    """Hot spots in latitude and longitude, a ratio of two columns, and a lifetime counter that keeps growing."""
    row_count = len(days)
    latitude, longitude = rng.uniform(40.5, 40.9, row_count), rng.uniform(-74.2, -73.7, row_count)
    route_km, promised_minutes = rng.gamma(2, 2, row_count), rng.uniform(15, 60, row_count)
    courier = rng.integers(0, 300, row_count)
    deliveries = (days + 1) * rng.integers(5, 60, 300)[courier] + rng.integers(0, 20, row_count)
    logits = 1.2 * np.log(route_km / promised_minutes) - 0.3 * np.log(deliveries) + rng.normal(0, 0.3, 300)[courier] + 3
    for _ in range(12):
        squared_distance = (latitude - rng.uniform(40.5, 40.9)) ** 2 + (longitude - rng.uniform(-74.2, -73.7)) ** 2
        logits += rng.normal(0, 2) * np.exp(-squared_distance / 0.004)
    columns = {"latitude": latitude, "longitude": longitude, "route_km": route_km, "promised_minutes": promised_minutes}
    return logits, columns | {"deliveries": deliveries, "courier": courier}


SIMULATORS = {"fraud": simulate_fraud, "sensors": simulate_sensors, "delivery": simulate_delivery}


def simulate_numeric_log(name: str, seed: int = 0) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    days = np.repeat(np.arange(DAY_COUNT), ROWS_PER_DAY)
    logits, columns = SIMULATORS[name](rng, days)
    labels = rng.random(len(days)) < expit(logits)
    return pl.DataFrame({"day": days, "label": labels} | columns).fill_nan(None)
