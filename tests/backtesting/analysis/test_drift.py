import numpy as np
import polars as pl
import pytest

import gradcast

DAY_COUNT, ROW_COUNT = 9, 4000


@pytest.fixture(scope="module")
def fields():
    """Each field changes in one known way."""
    rng = np.random.default_rng(0)
    day = np.repeat(np.arange(DAY_COUNT), ROW_COUNT)
    flipping, arriving = rng.integers(0, 2, len(day)), rng.random(len(day)) < 0.25
    log = pl.DataFrame(
        {
            "time": day,
            "label": rng.random(len(day)) < np.where(flipping == day % 2, 0.6, 0.4),
            "flipping": flipping,
            "shifting": rng.random(len(day)) < np.where(day % 2, 0.7, 0.4),
            "steady": rng.integers(0, 1000, len(day)),
            "arriving": rng.integers(0, 10, len(day)) + 100 * day * arriving,
            "tags": [f"same|day{index}" for index in day],
            "late": np.where(day >= 6, 1, None).tolist(),
        }
    )
    result = gradcast.backtest(log, time="time", label="label", period="number", policies="iu", lr=0.1, warmup=3)
    return {field["name"]: field for field in result.summary["fields"]}


@pytest.mark.parametrize(
    ("name", "new_ids", "mix_drift", "rate_drift"),
    [
        ("steady", 0, 0, 0),  # four rows per id: the uncorrected distance between two periods is over 25%
        ("shifting", 0, 0.3, 0),
        ("flipping", 0, 0, 0.2 / 0.5),
        ("arriving", 0.25, 0.22, 0),
        ("tags", 0.5, 0.5, 0),
    ],
)
def test_each_kind_of_drift_affects_only_its_own_measure(fields, name, new_ids, mix_drift, rate_drift):
    actual = [fields[name][measure]["mean"] for measure in ("new_ids", "mix_drift", "rate_drift")]
    assert actual == pytest.approx([new_ids, mix_drift, rate_drift], abs=0.025)


def test_a_field_is_not_measured_before_it_exists(fields):
    assert fields["late"]["new_ids"]["series"] == [None, None, None, 1, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"time": "day", "ignore": "second"},
        {"time": "second", "ignore": ["day", "session"]},
        {"time": "day", "ignore": ["second", "session"], "group": "session"},
    ],
    ids=["session column", "times", "group"],
)
def test_sessions_are_not_mix_drift(options):
    rng, session_count = np.random.default_rng(0), 200 * DAY_COUNT
    day = np.arange(session_count) // 200
    sessions = {
        "day": day,
        "second": (19_000 + day) * 86_400 + rng.integers(0, 86_400, session_count),
        "session": [f"s{index}" for index in range(session_count)],
        "user": rng.integers(0, 80, session_count),
        "device": rng.integers(0, 3, session_count),
        "shifting": rng.random(session_count) < np.where(day % 2, 0.7, 0.3),
    }
    log = pl.concat([pl.DataFrame(sessions)] * 6).with_columns(label=rng.random(6 * session_count) < 0.3)
    result = gradcast.backtest(log, label="label", policies="iu", model="fm", lr=0.1, warmup=2, **options)
    drifts = {field["name"]: field["mix_drift"]["mean"] for field in result.summary["fields"]}
    assert (drifts["user"], drifts["device"]) == (0, 0)
    assert drifts["shifting"] == pytest.approx(0.4, abs=0.1)
