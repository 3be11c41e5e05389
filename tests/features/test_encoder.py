"""Kind inference, excluded columns, the vocabulary and eviction."""

import logging
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import InputError, Settings
from gradcast.features import FeatureEncoder
from gradcast.logs import RawPeriod


def create_raw_period(labels=None, **columns):
    table = pl.DataFrame(columns)
    zeros = np.zeros(len(table), np.float32)
    labels = zeros if labels is None else np.asarray(labels, np.float32)
    return replace(
        RawPeriod.empty(0).with_columns(table), labels=labels, period_fraction=zeros, row_indices=np.arange(len(table))
    )


def lookup_ids(encoder, **columns):
    table = pl.DataFrame(columns)
    return encoder.lookup_rows(table, len(table)).feature_ids[:, 0].tolist()


def test_kinds_are_inferred_from_the_past_and_can_be_overridden():
    encoder = FeatureEncoder(Settings(id="version", quantity="count"))
    columns = {"count": [1, 2], "tags": ["a|b", "c"], "user": [1.0, None], "version": [1.1, 1.2]}
    encoder.add_period(create_raw_period(price=[1.0, 2.0], **columns))
    kinds = {"count": "quantity", "price": "id", "tags": "multi", "user": "id", "version": "id"}
    for prices in ([1.5, 2.0], [1.0, 2.0], [1.5, 2.0]):  # one period of fractions changes nothing
        encoder.add_period(create_raw_period(price=prices, **columns))
        assert encoder.column_kinds == kinds
    encoder.add_period(create_raw_period(price=[1.5, 2.0], **columns))
    assert encoder.column_kinds == kinds | {"price": "quantity"}
    assert [field.name for field in encoder.fields if field.column == "price" and not field.is_retired] == [
        "price:8",
        "price:48",
    ]


def test_declared_column_may_first_appear_in_a_later_period():
    encoder = FeatureEncoder(Settings(quantity="count"))
    encoder.add_period(create_raw_period(user=[1, 2]))
    encoder.add_period(create_raw_period(user=[1, 2], count=[1, 2]))
    assert (encoder.column_kinds, encoder.required_columns) == ({"user": "id", "count": "quantity"}, ["user"])


def test_unique_column_is_excluded_until_its_values_repeat(caplog):
    encoder = FeatureEncoder(Settings())
    with caplog.at_level(logging.INFO, "gradcast"):
        assert encoder.add_period(create_raw_period(request=range(200), customer=range(200))).fields == ()
    assert '"request" is unique to each row' in caplog.text
    assert encoder.add_period(create_raw_period(request=range(200, 400), customer=range(200))).fields == ("customer",)


@pytest.mark.parametrize(
    "make_leaky_column",
    [lambda y: y * 3, lambda y: [f"t{i}" if is_positive else None for i, is_positive in enumerate(y)]],
)
def test_target_leakage_raises_and_leaves_the_encoder_unchanged(make_leaky_column):
    labels = np.arange(300) % 3 == 0
    period, encoder = (
        create_raw_period(labels, user=np.arange(300) % 7, dwell=make_leaky_column(labels)),
        FeatureEncoder(Settings()),
    )
    with pytest.raises(InputError, match=r'"dwell" has target leakage.*--keep'):
        encoder.add_period(period)
    assert (encoder.fields, encoder.period_count) == ([], 0)
    assert FeatureEncoder(Settings(keep="dwell")).add_period(period).fields == ("dwell", "user")


def test_ids_are_out_of_vocabulary_until_min_count():
    encoder = FeatureEncoder(Settings(min_count=3))
    encoder.add_period(create_raw_period(item=["a", "a", "a", "b", "b"]))
    a, b, unseen = lookup_ids(encoder, item=["a", "b", "z"])
    assert a != b == unseen
    encoder.add_period(create_raw_period(item=["b"]))
    assert len(set(lookup_ids(encoder, item=["a", "b", "z"]))) == 3


def test_max_ids_bounds_the_table_without_collisions():
    learner, sizes = gradcast.Learner(time="day", label="y", lr=0.1, max_ids=500, id="item"), []
    for day in range(300):
        items = [f"item {day} {number}" for number in range(40)]
        learner.update(pl.DataFrame({"day": day, "y": np.arange(80) // 2 % 2, "item": items * 2}))
        assert len(set(lookup_ids(learner.encoder, item=items))) == 40
        sizes.append((learner.policy.model.table_size, len(learner.encoder.token_strings.to_frame())))
    assert np.max(sizes) <= 500 + 42


@pytest.mark.parametrize("policy", ["iu", "bu-3", "lookahead"])
def test_evicted_id_is_reset_before_reuse(policy):
    learner = gradcast.Learner(time="day", label="y", lr=0.5, max_age=1, policy=policy, model="fm")

    def learn_day(day, item, label):
        learner.update(pl.DataFrame({"day": day, "y": [label] * 20, "item": item}))

    learn_day(0, "old", 1)
    (row,) = lookup_ids(learner.encoder, item=["old"])
    learn_day(1, "other", 0)
    assert learner.predict(pl.DataFrame({"item": ["old"]})) == learner.predict(pl.DataFrame({"item": ["never"]}))
    assert not learner.policy.model.tables.embeddings[row].any()
    learn_day(2, "new", 0)
    assert lookup_ids(learner.encoder, item=["new"]) == [row]
    assert learner.policy.model.get_linear_weights()[row] < 0  # unaffected by the old id's clicks in BU's window


def test_extreme_values_give_finite_predictions():
    extremes = [1e308, float("inf"), -float("inf"), float("nan"), 0.5] * 40
    weighted = [[{"id": "a", "value": value}] for value in extremes]
    log = pl.DataFrame(
        {"day": np.arange(200) // 50, "y": np.arange(200) % 2, "x": extremes, "v": weighted, "w": weighted}
    )
    assert np.isfinite(gradcast.Learner(time="day", label="y", lr=0.1).update(log).predict(log)).all()


def test_a_long_table_scores_as_its_short_slices_do():
    rng = np.random.default_rng(0)
    log = gradcast.simulate(periods=6, rows=4000)
    counts = rng.integers(0, 300, len(log))
    log = log.with_columns(
        label=pl.Series(rng.random(len(log)) < counts / 400),
        count=counts,
        count_text=pl.Series(counts).cast(pl.String).set(pl.Series(counts % 17 == 0), None),
        price=pl.Series(counts / 8).cast(pl.String).set(pl.Series(counts % 19 == 0), "unknown"),
        tags=pl.format("a{}|b{}", pl.Series(counts % 5), pl.Series(counts % 7)),
        added=pl.when(pl.col("time").rank("dense") > 2, pl.Series(counts % 3 > 0)).then(pl.Series(counts % 11)),
    )
    learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1).update(log)
    expected = np.concatenate([learner.predict(rows) for rows in log.iter_slices(1500)])
    np.testing.assert_array_equal(learner.predict(log), expected)
