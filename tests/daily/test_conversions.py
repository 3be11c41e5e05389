"""Late conversions in the daily job, delivered as restated periods or as feeds."""

import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import gradcast
from gradcast import InputError, Learner, Stopped, update
from tests.daily.conversion_log import (
    FIRST_TIME,
    OPTIONS,
    WINDOW_DAYS,
    assert_learned,
    build_log,
    export_rows,
    fail_at_sync,
    get_feed,
    get_impressions,
    is_in_days,
    predict_day,
    set_labels,
)
from tests.daily.simulated_days import read_files


@pytest.fixture
def model_directory(new_directory):
    """A model directory that has learned days 0 to 5, with the conversions of those days."""
    update(new_directory, export_rows(0, 6), **OPTIONS)
    return new_directory


@pytest.fixture
def learned_numbers(monkeypatch):
    """The number of each period that a learner learns from now on."""
    numbers, learn_period = [], Learner.learn_period

    def record_period(learner, raw, *arguments, **options):
        numbers.append(raw.period_number)
        return learn_period(learner, raw, *arguments, **options)

    monkeypatch.setattr(Learner, "learn_period", record_period)
    return numbers


def deliver_day(directory, day, route, **options):
    if route == "feed":
        return update(directory, get_impressions(day, day + 1), labels=get_feed(day, day + 1), **options)
    return update(directory, export_rows(day - WINDOW_DAYS, day + 1), **options)


def remove_conversions(ids):
    return set_labels(build_log().with_columns(bought_at=pl.when(~pl.col("id").is_in(ids.implode())).then("bought_at")))


def find_conversions(row_day, label_day):
    rows = build_log().filter(
        is_in_days("time", row_day, row_day + 1), is_in_days("bought_at", label_day, label_day + 1)
    )
    return rows.select("id", "bought_at")


@pytest.mark.parametrize(("route", "policy"), [("restated", "iu"), ("feed", "lookahead")])
def test_daily_job_equals_the_backtest_without_a_replay(new_directory, learned_numbers, route, policy):
    options = OPTIONS | {"policy": policy, "warmup": 4}
    log = export_rows(0, 12, 99)
    scored = gradcast.backtest(log, jobs=1, seeds=1, save_predictions=True, **options).predictions
    expected = dict(scored.filter(pl.col("policy") == policy).select("row", "p").iter_rows())
    learned_numbers.clear()
    for day in range(8):
        status = deliver_day(new_directory, day, route, retain=2, **options)
        if day >= 3:
            ids = get_impressions(day + 1, day + 2)["id"]
            np.testing.assert_allclose(predict_day(new_directory, day + 1), [expected[i] for i in ids], atol=1e-6)
    assert len(learned_numbers) == 8
    assert len(status["versions"]) <= 3


@pytest.mark.parametrize("route", ["restated", "feed"])
def test_backtest_winner_takes_conversions(new_directory, route):
    gradcast.backtest(export_rows(0, 7), jobs=1, warmup=2, **OPTIONS).learner.save(new_directory)
    for day in (7, 8):
        deliver_day(new_directory, day, route)
    assert_learned(new_directory, 9)


def test_rates_are_tuned_on_the_conversions_of_later_feeds(new_directory):
    options = {"lr": None, "warmup": 4}
    for day in range(5):
        deliver_day(new_directory, day, "feed", **OPTIONS | options)
    assert_learned(new_directory, 5, **options)


def test_saved_learner_takes_restated_periods(new_directory):
    Learner(**OPTIONS).update(export_rows(0, 6)).save(new_directory)
    deliver_day(new_directory, 6, "restated")
    deliver_day(new_directory, 7, "feed")
    assert_learned(new_directory, 8)


@pytest.mark.parametrize("route", ["restated", "feed"])
def test_repeated_input_changes_nothing(model_directory, route):
    deliver_day(model_directory, 6, route)
    before = read_files(model_directory)
    deliver_day(model_directory, 6, route)
    assert read_files(model_directory) == before
    update(model_directory, export_rows(3, 6))  # an older export withdraws no conversion
    update(model_directory, get_impressions(3, 7))
    assert gradcast.status(model_directory)["versions"][-1]["version"] == 2
    if route == "feed":
        before = read_files(model_directory)
        update(model_directory, labels=get_feed(6, 7).reverse())
        assert read_files(model_directory) == before
    assert_learned(model_directory, 7)


@pytest.mark.parametrize(
    ("row_day", "label_day", "replay_count"), [(4, 5, 0), (5, 5, 2), (1, 2, 2)], ids=["open", "own", "closed"]
)
def test_conversion_delivered_after_its_period(new_directory, learned_numbers, row_day, label_day, replay_count):
    late = find_conversions(row_day, label_day)
    log = remove_conversions(late["id"])
    for day in (2, 3, 5):
        update(new_directory, export_rows(0, day + 1, log=log), gate=False, **OPTIONS)
    learned_numbers.clear()
    assert update(new_directory, labels=late)["version"] == 4
    assert len(learned_numbers) == replay_count
    assert_learned(new_directory, 6)


def test_metrics_are_those_of_the_served_model_although_a_lagging_feed_causes_replays(model_directory):
    expected = []
    for day in range(6, 11):
        expected.append(
            log_loss(export_rows(day, day + 1, 99)["label"].fill_null(0), predict_day(model_directory, day))
        )
        update(model_directory, get_impressions(day, day + 1), labels=get_feed(day - 1, day), gate=False)
    periods = update(model_directory, labels=get_feed(10, 11))["periods"]
    np.testing.assert_allclose([period["logloss"] for period in periods[6:8]], expected[:2], atol=1e-6)
    assert_learned(model_directory, 11)


def test_conversion_that_no_version_can_learn_is_counted(new_directory):
    late = find_conversions(3, 4)
    log = remove_conversions(late["id"])
    update(new_directory, export_rows(0, 10, log=log), retain=2, **OPTIONS)
    for _ in range(2):
        assert update(new_directory, export_rows(0, 10))["conversions"]["too_late"] == len(late)
    assert_learned(new_directory, 10, log)


def test_conversion_is_kept_for_its_row_and_the_others_are_counted(model_directory):
    unknown = pl.DataFrame({"id": [-1, -2], "bought_at": [FIRST_TIME + timedelta(5)] * 2})
    feed = get_feed(6, 8)
    counts = update(model_directory, labels=[feed, unknown])["conversions"]
    assert (counts["pending"], counts["unmatched"]) == ((feed["id"] >= 6 * 120).sum(), 2)
    counts = update(model_directory, get_impressions(6, 8))["conversions"]
    matched_count = build_log().filter(is_in_days("bought_at", 6, 8))["label"].sum()
    expected = {"matched": matched_count, "past_window": len(feed) - matched_count, "unmatched": 2}
    assert counts == expected | {"pending": 0, "too_late": 0}
    assert_learned(model_directory, 8)


def test_cumulative_feed_is_counted_once_and_storage_is_bounded(new_directory):
    for day in range(11):
        status = update(new_directory, get_impressions(day, day + 1), labels=get_feed(0, day + 1), retain=2, **OPTIONS)
    assert sum(status["conversions"].values()) == len(get_feed(0, 11))
    assert status["conversions"]["matched"] == export_rows(0, 11)["label"].sum()
    assert len(list((new_directory / "rows").iterdir())) == 2 + WINDOW_DAYS
    assert [period["label_rate"] for period in status["periods"]] == [
        export_rows(day, day + 1, 11)["label"].sum() / 120 for day in range(11)
    ]


def test_feed_formats_id_types_and_repeated_conversions(model_directory, tmp_path):
    feed = get_feed(6, 7)
    feed[::2].with_columns(pl.col("id").cast(pl.Float64)).write_parquet(tmp_path / "first.parquet")
    later = feed.with_columns(pl.col("bought_at") + timedelta(hours=1))  # the earliest conversion of a row counts
    pl.concat([later, feed[1::2]]).write_csv(tmp_path / "second.csv")
    update(model_directory, get_impressions(6, 7), labels=[tmp_path / "second.csv", tmp_path / "first.parquet"])
    assert_learned(model_directory, 7)


def test_rows_that_share_an_id_share_its_conversions(new_directory):
    impressions = get_impressions(0, 5).with_columns(pl.col("id") // 2 * 2)
    feed = get_feed(0, 5)
    update(new_directory, impressions, labels=feed, **OPTIONS)
    assert_learned(new_directory, 5, set_labels(impressions.join(feed, on="id", how="left")))


def test_identical_rows_without_ids_take_restated_labels(new_directory):
    log = build_log().drop("id").with_columns(pl.col("time", "bought_at").dt.truncate("1d"))
    for day in range(6):
        rows = export_rows(day - WINDOW_DAYS, day + 1, log=log).sample(fraction=1, shuffle=True, seed=day)
        update(new_directory, rows.with_columns(pl.col("time").dt.date()), gate=False, **OPTIONS | {"row_id": None})
    expected = Learner(**OPTIONS | {"row_id": None}).update(export_rows(0, 6, log=log))
    np.testing.assert_array_equal(predict_day(new_directory, 6), predict_day(expected, 6))


def test_late_rows_take_their_conversions(new_directory):
    is_late = is_in_days("time", 3, 4) & (pl.col("id") % 10 == 1)
    update(new_directory, get_impressions(0, 5).filter(~is_late), labels=get_feed(0, 5), **OPTIONS)
    assert update(new_directory, get_impressions(0, 5).filter(is_late), again="add")["conversions"]["unmatched"] == 0
    assert_learned(new_directory, 5)


def test_conversions_can_be_withdrawn(model_directory):
    log = remove_conversions(find_conversions(4, 5)["id"][:3])
    update(model_directory, export_rows(3, 6, log=log))
    wrong = get_impressions(4, 5).select("id", bought_at=pl.col("time") + timedelta(1))
    update(model_directory, labels=wrong, gate=False)
    update(model_directory, drop_labels=wrong)
    assert_learned(model_directory, 6, log)


def test_feed_survives_a_kill_at_any_sync_and_a_rollback(model_directory, tmp_path):
    for call_index in range(0, 12, 3):
        directory = shutil.copytree(model_directory, tmp_path / str(call_index))
        with fail_at_sync(call_index):
            deliver_day(directory, 6, "feed")
        deliver_day(directory, 6, "feed")
        np.testing.assert_array_equal(predict_day(directory, 7), predict_day(tmp_path / "0", 7))
    gradcast.rollback(directory)
    with pytest.raises(Stopped, match="rollback"):
        deliver_day(directory, 7, "feed")
    update(directory, accept="2024-01-07")
    assert_learned(directory, 8)


def test_gate_stops_a_period_until_its_conversions_arrive(new_directory):
    log = build_log(1000)
    update(new_directory, export_rows(0, 6, log=log), **OPTIONS)
    with pytest.raises(Stopped, match="a feed with --labels"):
        update(new_directory, export_rows(6, 7, 0, log))
    update(new_directory, labels=log.filter(is_in_days("bought_at", 6, 7)))
    assert_learned(new_directory, 7, log)


def test_bad_feed_changes_nothing(model_directory, tmp_path):
    before = read_files(model_directory)
    with pytest.raises(InputError, match='no column "bought_at"'):
        update(model_directory, get_impressions(6, 7), labels=get_feed(6, 7).drop("bought_at"))
    assert read_files(model_directory) == before
    with pytest.raises(InputError, match="--labels needs a model with --row-id"):
        update(tmp_path / "other", export_rows(0, 2), labels=get_feed(0, 2), **OPTIONS | {"row_id": None})


def test_damaged_feed_file_is_reported_and_can_be_delivered_again(model_directory):
    deliver_day(model_directory, 6, "feed")
    (path,) = (model_directory / "labels").glob("feed*")
    path.write_bytes(b"")
    with pytest.raises(InputError, match="delete it and pass every recent feed again"):
        deliver_day(model_directory, 7, "feed")
    path.unlink()
    update(model_directory, get_impressions(7, 8), labels=get_feed(6, 8))
    assert_learned(model_directory, 8)
