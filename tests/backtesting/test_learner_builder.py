"""A backtest's winner continues as the daily job."""

import json

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import Stopped, update
from gradcast.persistence.state_file import read_state
from gradcast.policies import get_policy_class
from gradcast.policies.registry import POLICIES
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    flip_labels,
    format_day,
    get_day,
    get_days,
    get_timestamped_day,
    run_in_new_process,
)

NAMES = [policy.replace("-b", "-2") for policy in POLICIES]
DEPLOYABLE = [policy for policy in NAMES if not get_policy_class(policy).sees_future]
TUNING = {"time": "time", "label": "label", "warmup": 3, "lag_weights": (0.7, 0.3), "hidden": (8,), "dropout": 0.1}


def _run_daily_job(root, number):
    for policy in DEPLOYABLE:
        update(root / policy, get_day(number), policy=policy, **TUNING)


def test_a_new_process_for_each_period_gives_the_backtests_predictions(tmp_path):
    """Tuning included: no rate is given to either."""
    result = gradcast.backtest(get_days(6), policies=DEPLOYABLE, save_predictions=True, **TUNING)
    for number in range(5):
        run_in_new_process(_run_daily_job, tmp_path, number)
        for policy in DEPLOYABLE if number >= 2 else ():
            expected = result.predictions.filter(pl.col("row") // 300 == number + 1, policy=policy)["p"]
            actual = gradcast.Learner.load(tmp_path / policy).predict(get_day(number + 1))
            np.testing.assert_array_equal(actual, expected, err_msg=policy)
    for summary in result.summary["policies"]:
        live = gradcast.status(tmp_path / summary["name"])["periods"][3:]
        assert [period["logloss"] for period in live] == [period["logloss"] for period in summary["periods"][:2]]


@pytest.mark.parametrize("options", [{}, {"label_delay": 1, "policy": "lookahead"}])
@pytest.mark.parametrize("is_cumulative", [True, False])
def test_update_completes_a_last_period_that_was_unfinished(tmp_path, is_cumulative, options):
    early, late = get_timestamped_day(9).head(20), get_timestamped_day(9).tail(280)
    history = [get_timestamped_day(number) for number in range(9)]
    assert gradcast.backtest([*history, early], out=tmp_path, **OPTIONS | options | {"warmup": 3}).summary["gate"] == []
    update(
        tmp_path / "model",
        [*history, get_timestamped_day(9)] if is_cumulative else late,
        config=tmp_path / "config.toml",
    )
    assert_learned(tmp_path / "model", *history, get_timestamped_day(9), **options)


def test_the_gate_has_the_backtests_history(tmp_path):
    gradcast.backtest(get_days(10), out=tmp_path, **OPTIONS)
    with pytest.raises(Stopped, match="rows"):
        update(tmp_path / "model", get_day(10).head(30))


def test_a_backtest_lists_what_the_gate_would_stop_and_accepts_skips(tmp_path):
    log = pl.concat(
        [
            get_days(6),
            get_day(6).head(30),
            get_days(7, 9),
            get_day(9).with_columns(label=pl.lit(0, pl.Int8)),
            get_day(10),
        ]
    )
    stops = gradcast.backtest(log, **OPTIONS).summary["gate"]
    assert [(stop["start"], stop["check"]) for stop in stops] == [
        (format_day(6), "rows"),
        (format_day(9), "label_rate"),
    ]
    skip = [stop["start"] for stop in stops]
    assert gradcast.backtest(log, skip=skip, out=tmp_path, **OPTIONS).summary["gate"] == []
    update(tmp_path / "other", log, skip=skip, **OPTIONS)
    for directory in (tmp_path / "model", tmp_path / "other"):
        update(directory, pl.concat([log, get_day(11)]))
        assert_learned(directory, get_days(6), get_days(7, 9), get_days(10, 12))


def read_model_directory(directory):
    """Return the catalog without its timestamps, and the state in each file, as comparable plain values."""
    catalog = json.loads((directory / "catalog.json").read_text())["content"]
    del catalog["events"]
    for version in catalog["versions"].values():
        del version["published"]

    def to_plain(value):
        if isinstance(value, pl.DataFrame):
            return [str(value.schema), value.rows()]
        if isinstance(value, bytes):
            return value.hex()
        return [str(value.dtype), value.shape, value.tobytes().hex()]

    paths = sorted(directory.glob("*/*.safetensors"))
    states = {path.name: json.loads(json.dumps(read_state(path), default=to_plain)) for path in paths}
    return catalog, states


@pytest.mark.parametrize(
    ("day_count", "options", "skip"),
    [
        (12, {"policy": "lookahead", "lr": None, "warmup": 6}, None),
        (8, {"policy": "fgd-2", "seeds": 2}, None),
        (7, {}, None),
        (12, {"label_delay": 4, "warmup": 3, "slice": "site"}, None),
        (12, {}, [format_day(2), format_day(9)]),
    ],
    ids=["tuned", "two seeds", "within retention", "label delay", "skipped periods"],
)
def test_the_winners_directory_equals_the_one_that_update_builds(tmp_path, day_count, options, skip):
    log = get_days(day_count)
    gradcast.backtest(log, out=tmp_path, skip=skip, **OPTIONS | options)
    update(tmp_path / "updated", log, config=tmp_path / "config.toml", skip=skip)
    actual_catalog, actual_states = read_model_directory(tmp_path / "model")
    expected_catalog, expected_states = read_model_directory(tmp_path / "updated")
    assert len(expected_catalog["versions"]) == 2
    assert actual_states.keys() == expected_states.keys()
    for file_name, expected_state in expected_states.items():
        assert [key for key in expected_state if actual_states[file_name][key] != expected_state[key]] == [], file_name
    assert actual_catalog == expected_catalog


@pytest.mark.parametrize("day_count", [6, 12])
def test_the_winner_of_a_repeated_backtest_accepts_corrected_rows_within_retention(tmp_path, day_count):
    for policy in ("iu", "bu-2"):
        gradcast.backtest(get_days(day_count), out=tmp_path, **OPTIONS | {"policy": policy})
    corrected = day_count - 5
    update(tmp_path / "model", flip_labels(get_day(corrected)), again="replace")
    parts = get_days(corrected), flip_labels(get_day(corrected)), get_days(corrected + 1, day_count)
    assert_learned(tmp_path / "model", *parts)
