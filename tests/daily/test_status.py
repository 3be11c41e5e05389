"""The candidate's comparison, what `status` says has been learned, and the statistics of each column."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import gradcast
from gradcast import InputError
from gradcast.daily.candidate_scoring import compute_paired_sums
from gradcast.daily.candidate_verdict import combine_sums
from tests.daily.simulated_days import OPTIONS, format_day, get_day, get_days, get_timestamped_day, read_files


def add_baseline(rows):
    return rows.with_columns(old_p=0.2 + pl.int_range(pl.len()) % 10 / 100)


def test_three_models_are_scored_on_the_same_later_rows(new_directory):
    gradcast.update(new_directory, add_baseline(get_days(2)), baseline="old_p", **OPTIONS)
    status = gradcast.update(new_directory, add_baseline(get_day(2)), promote=False)
    assert status["comparison"]["outcome"] == "untested"
    gradcast.update(new_directory, add_baseline(get_days(3, 5)), promote=False)
    comparison = gradcast.status(new_directory)["comparison"]

    rows = add_baseline(get_days(3, 5))
    predictions = [gradcast.Learner(**OPTIONS).update(get_days(day)).predict(get_day(day)) for day in (3, 4)]
    candidate_loss = log_loss(rows["label"], np.concatenate(predictions))
    references = {"served": gradcast.Learner.load(new_directory).predict(rows), "baseline": rows["old_p"]}
    for name, probabilities in references.items():
        scores = comparison[name]
        assert scores["rows"] == 600
        assert scores["logloss"] == pytest.approx(log_loss(rows["label"], probabilities))
        assert scores["candidate_logloss"] == pytest.approx(candidate_loss)
        assert scores["low"] < scores["gain"] < scores["high"]
    assert gradcast.promote(new_directory)["comparison"] is None


def test_a_bad_candidate_is_detected_on_given_rows(model_directory):
    inverted = get_day(10).with_columns(label=1 - pl.col("label"))
    gradcast.update(model_directory, inverted, promote=False, gate=False)
    files = read_files(model_directory)
    comparison = gradcast.status(model_directory, get_days(9, 13))["comparison"]
    assert (comparison["outcome"], comparison["served"]["rows"]) == ("worse", 600)
    assert comparison["sentence"].startswith("Do not promote version")
    assert read_files(model_directory) == files
    with pytest.raises(InputError, match="pass labeled rows of a later period"):
        gradcast.status(model_directory, get_day(10))


def test_unfinished_rows_are_scored_by_the_candidate_itself(new_directory):
    gradcast.update(new_directory, [get_timestamped_day(day) for day in range(2)], **OPTIONS)
    morning = get_timestamped_day(3).head(150)
    status = gradcast.update(new_directory, [get_timestamped_day(2), morning], promote=False)
    (period,) = status["comparison"]["periods"]
    candidate = gradcast.Learner.load(new_directory, model_version=status["candidate"]["version"])
    assert not period["is_learned"]
    assert period["candidate_logloss"] == pytest.approx(log_loss(morning["label"], candidate.predict(morning)))


def test_scores_of_an_undone_version_are_not_the_candidates(model_directory):
    gradcast.update(model_directory, get_days(10, 13))
    gradcast.rollback(model_directory)
    accepted = f"{format_day(11)}..{format_day(12)}"
    status = gradcast.update(model_directory, get_day(13), skip=format_day(10), accept=accepted, promote=False)
    assert [period["start"] for period in status["comparison"]["periods"]] == [format_day(13)]


@pytest.mark.parametrize("period_count", [1, 7])
def test_equally_good_models_rarely_differ(period_count):
    rng = np.random.default_rng(0)

    def simulate_period():
        labels = (rng.random(500) < 0.2).astype(np.float32)
        return compute_paired_sums(labels, 5 - 4 * labels, *rng.uniform(0.03, 0.07, (2, 500)))

    outcomes = [combine_sums([simulate_period() for _ in range(period_count)]).outcome for _ in range(300)]
    assert outcomes.count("noise") / len(outcomes) > 0.92


def test_delayed_periods_are_not_reported_as_learned(new_directory):
    status = gradcast.update(new_directory, get_days(2), label_delay=2, **OPTIONS)
    assert (status["learned_through"], status["rows_learned"]) == (None, 0)
    status = gradcast.update(new_directory, get_days(5))
    assert (status["learned_through"], status["delivered_through"]) == (format_day(2), format_day(4))
    assert [period["labels"] for period in status["periods"]] == ["final"] * 3 + ["delayed"] * 2


def test_open_label_windows_are_marked_and_corrected_for(new_directory):
    delays = pl.duration(hours=pl.int_range(pl.len()) % 48)
    log = pl.concat(map(get_timestamped_day, range(9)))
    log = log.with_columns(converted=pl.when(pl.col("label") == 1).then(pl.col("time") + delays))
    gradcast.update(new_directory, log.head(1500), label_time="converted", label_window="2d", **OPTIONS)
    status = gradcast.update(new_directory, log.head(2400), promote=False)
    assert (status["learned_through"], status["labels_final_through"]) == (format_day(4), format_day(2))
    assert [period["labels"] for period in status["periods"]] == ["final"] * 6 + ["open"] * 2
    for comparison in (status["comparison"], gradcast.status(new_directory, log)["comparison"]):
        assert comparison["served"]["candidate_calibration"] == pytest.approx(1, abs=0.3)


def test_drift_is_small_until_a_column_shifts(new_directory):
    def create_day(index, shift=0):
        rng = np.random.default_rng(index)
        columns = {
            "count": rng.integers(0, 3000, 800) + 1500 * shift,
            "signup": pl.Series(rng.integers(18_000, 19_000, 800) + 500 * shift).cast(pl.Date),
            "price": rng.normal(shift, 1, 800),
            "vector": rng.normal(0, 1 + 9 * shift, (800, 8)).tolist(),
            "user": [f"u{number}" for number in rng.integers(0, 500, 800) + 500 * shift],
        }
        return pl.DataFrame(columns).with_columns(time=index, label=rng.integers(0, 2, 800))

    status = gradcast.update(new_directory, [create_day(0), create_day(1), create_day(2, 1)], gate=False, **OPTIONS)
    unchanged, shifted = ([column["drift"] for column in day["columns"].values()] for day in status["periods"][-2:])
    assert max(unchanged) < 0.1
    assert min(shifted) > 0.3


def test_column_shares(new_directory):
    gradcast.update(new_directory, get_days(10), **OPTIONS)
    known_users = get_days(10)["user"].to_list()
    row_index = pl.int_range(pl.len())
    site = pl.when(row_index < 60).then(pl.lit("new")).when(row_index >= 160).then(pl.col("site").cast(pl.String))
    status = gradcast.update(new_directory, get_day(10).with_columns(site=site).drop("device"), gate=False)
    columns = status["periods"][-1]["columns"]
    assert columns["site"]["missing"] == pytest.approx(100 / 300)
    assert columns["site"]["unknown"] == pytest.approx(60 / 200, abs=0.02)
    assert columns["site"]["drift"] >= 0.15
    assert columns["user"]["unknown"] == pytest.approx(1 - get_day(10)["user"].is_in(known_users).mean())
    assert columns["device"] == {"unknown": None, "missing": 1, "drift": None}
