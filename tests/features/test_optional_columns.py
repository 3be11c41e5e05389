"""An update never makes a column required, and rows without an optional column score like typical rows."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import gradcast
from gradcast import InputError, Settings
from gradcast.features import FeatureEncoder
from tests.features.test_encoder import create_raw_period

ROW_COUNT = 1000
NEW_COLUMNS = {
    "constant": lambda rng, z: ["v2"] * ROW_COUNT,
    "informative": lambda rng, z: z,
    "skewed": lambda rng, z: np.where(z > -1, "high", "low"),
    "tags": lambda rng, z: rng.choice(["a|b", "a|c"], ROW_COUNT),
    "repeating_request_id": lambda rng, z: rng.integers(0, 500, ROW_COUNT).astype(str),
}


def create_day(day, new_column=None):
    rng = np.random.default_rng(day)
    site, z = rng.integers(0, 4, ROW_COUNT), rng.standard_normal(ROW_COUNT)
    labels = rng.random(ROW_COUNT) < expit(0.5 * site + 0.7 * z - 2.5)
    rows = pl.DataFrame({"day": day, "y": labels, "site": site})
    return rows.with_columns(extra=pl.Series(NEW_COLUMNS[new_column](rng, z))) if new_column else rows


@pytest.mark.parametrize("name", NEW_COLUMNS)
def test_rows_without_a_new_column_score_as_they_would_have(name):
    reference, learner = (gradcast.Learner(time="day", label="y", policy="iu", lr=0.1, threads=1) for _ in range(2))
    test_rows = pl.concat([create_day(day) for day in range(20, 25)])

    def compute_logloss(model):
        p = model.predict(test_rows)
        return -np.log(np.where(test_rows["y"], p, 1 - p)).mean()

    for day in range(11):  # the column comes on day 3, and goes again on day 6
        rows = create_day(day, name if 3 <= day < 6 else None)
        if name == "repeating_request_id" and day < 3:
            rows = rows.with_columns(extra=pl.format("r{}-{}", "day", pl.int_range(pl.len())))
        reference.update(create_day(day))
        learner.update(rows)
        assert learner.encoder.required_columns == ["site"]
        assert compute_logloss(learner) < 1.01 * compute_logloss(reference)
    assert not any(field.imputer for field in learner.encoder.fields)


def test_column_that_was_once_empty_is_never_required_again():
    encoder = FeatureEncoder(Settings())
    encoder.add_period(create_raw_period(site=[1], user=[1]))
    with pytest.raises(InputError, match='no column "user"'):
        encoder.require_columns(["site"])
    encoder.add_period(create_raw_period(site=[1], user=[None]))
    encoder.add_period(create_raw_period(site=[1], user=[1]))
    encoder.require_columns(["site"])


@pytest.mark.parametrize("min_count", [1, 3])
def test_session_id_becomes_optional_even_as_the_group(min_count):
    sessions = pl.format("s{}-{}", "day", pl.int_range(pl.len()) // 5)
    days = [create_day(day).with_columns(session=sessions) for day in range(6)]
    options = {"group": "session", "policies": "iu", "model": "fm", "lr": 0.1, "min_count": min_count}
    learner = gradcast.backtest(days[:5], time="day", label="y", threads=1, **options).learner
    assert learner.encoder.required_columns == ["site"]
    assert learner.predict(days[5].drop("session")) == pytest.approx(learner.predict(days[5]), abs=0.02)
