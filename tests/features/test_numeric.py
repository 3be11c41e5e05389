"""Quantile bins, dense features, the tests on integer columns, and vectors."""

import copy

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import gradcast
from gradcast import InputError, Settings
from gradcast.evaluation.metrics import compute_metrics
from gradcast.features import FeatureEncoder, is_bin_field
from gradcast.persistence.state_file import read_state, write_state
from tests.features.numeric_logs import COLUMNS, EPOCH, create_log
from tests.features.test_encoder import create_raw_period, lookup_ids


def list_cells(rows):
    """Return each row's (ids, weights) by field, whatever the numbering of its bags."""
    rows = rows.take(np.arange(len(rows)))
    return rows.feature_ids.tolist(), *(array.tolist() for array in rows.bags)


def create_mixed_period(rng, day, row_count=300):
    z = rng.standard_normal(row_count)
    columns = {
        "count": np.exp(4 + z).astype(np.int64),
        "price": [rng.choice(["unknown", None]) if value > 1.5 else f"{value:.3f}" for value in z],
        "slot": rng.integers(0, 4, row_count),
        "stamp": EPOCH + 86_400 * day + rng.uniform(0, 600, row_count),
        "vector": pl.Series(rng.standard_normal((row_count, 3))).arr.to_list(),
        "weight": rng.integers(0, 9, row_count) / (2 if day > 1 else 1),
    }
    if day in (2, 3, 6):
        columns |= {"late": rng.standard_normal(row_count), "late_tags": rng.choice(["a|b", "c"], row_count)}
    return create_raw_period(rng.random(row_count) < expit(2 * z), **columns)


@pytest.mark.parametrize("name", [*COLUMNS, "vector"])
def test_one_informative_column_gives_nearly_the_true_auc(name):
    *history, today = create_log(name).partition_by("day")
    learner = gradcast.Learner(time="day", label="y", ignore="true_p", threads=1).update(history)
    labels, weights = today["y"].to_numpy().astype(np.float32), np.ones(len(today), np.float32)
    actual, expected = (
        compute_metrics(labels, p, weights)["auc"] for p in (learner.predict(today), today["true_p"].to_numpy())
    )
    assert actual > expected - 0.02


@pytest.mark.parametrize("options", [{}, {"min_count": 3, "max_age": 2}])
def test_training_encodes_rows_as_a_restored_encoder_served_them(options, tmp_path):
    rng, encoder = np.random.default_rng(0), FeatureEncoder(Settings(**options))
    encoder.add_period(create_mixed_period(rng, 0))
    for day in range(1, 9):
        write_state(encoder.state_dict(), tmp_path / "state")
        restored = FeatureEncoder(encoder.settings)
        restored.load_state_dict(read_state(tmp_path / "state"))
        raw_period = create_mixed_period(rng, day)
        served = restored.lookup_rows(raw_period.columns, len(raw_period))
        period = encoder.add_period(raw_period)
        served, trained = served.take(period.order), period.mask_new_ids(period.rows)
        assert list_cells(served) == list_cells(trained.resize_fields(served.field_count))
        np.testing.assert_array_equal(
            served.dense_features, trained.dense_features[:, : served.dense_features.shape[1]]
        )
    assert encoder.column_kinds["weight"] == "quantity"
    assert "count:48" in period.fields


def test_encoding_does_not_depend_on_row_order():
    rng = np.random.default_rng(0)
    encoders = [FeatureEncoder(Settings()) for _ in range(2)]
    for day in range(5):
        raw_period = create_mixed_period(rng, day)
        reversed_period = create_raw_period(raw_period.labels[::-1], **raw_period.columns.reverse().to_dict())
        first, second = (
            encoder.add_period(raw).rows for encoder, raw in zip(encoders, (raw_period, reversed_period), strict=True)
        )
        np.testing.assert_array_equal(first.dense_features, second.dense_features)
        np.testing.assert_array_equal(
            first.bags.per_sample_weights.sum(dtype=np.float64), second.bags.per_sample_weights.sum(dtype=np.float64)
        )
        keys = [
            encoder.vocabulary.keys[rows.feature_ids[:, 0]]
            for encoder, rows in zip(encoders, (first, second), strict=True)
        ]
        np.testing.assert_array_equal(*keys)


def test_float32_and_its_text_share_a_bin():
    values = pl.Series(np.random.default_rng(0).integers(1, 30, 500) / 10)  # every edge is one of the values
    notations = [values, values.cast(pl.Float32), values.cast(pl.String), values.cast(pl.Float32).cast(pl.Float64)]
    for training_values in notations:
        encoder = FeatureEncoder(Settings())
        encoder.add_period(create_raw_period(x=training_values))
        encoded = [encoder.lookup_rows(notation.to_frame("x"), 500) for notation in notations]
        assert all((rows.feature_ids == encoded[0].feature_ids).all() for rows in encoded)
        assert all((rows.dense_features == encoded[0].dense_features).all() for rows in encoded)


def test_missing_value_and_each_word_have_their_own_id():
    encoder = FeatureEncoder(Settings(quantity="x"))
    encoder.add_period(create_raw_period(x=["1.5", "2.5", "unknown", "none", None]))
    ids = lookup_ids(encoder, x=["1.5", "2.5", "unknown", "none", None, "other"])
    assert len(set(ids)) == 6
    assert ids[-1] == encoder.fields[0].oov_index


def test_dense_features_keep_the_resolution_of_an_epoch_time():
    encoder = FeatureEncoder(Settings(id="declared"))
    seconds = EPOCH + 7 * np.arange(200)
    encoder.add_period(create_raw_period(at=seconds, slot=seconds % 3, declared=seconds % 3, site=["a"] * 200))
    dense_features = encoder.lookup_rows(pl.DataFrame({"at": [EPOCH, EPOCH + 1], "slot": [2, None]}), 2).dense_features
    assert dense_features.shape == (2, 2)
    assert dense_features[1, 0] - dense_features[0, 0] == 1
    np.testing.assert_array_equal(dense_features[:, 1], [2, np.nan])


@pytest.mark.parametrize("label_delay", [0, 2])
def test_edges_follow_a_growing_column(label_delay):
    rng, encoder = np.random.default_rng(0), FeatureEncoder(Settings(label_delay=label_delay))
    for day in range(6):
        encoder.add_period(create_raw_period(x=day + rng.random(500)))
    _, counts = np.unique(lookup_ids(encoder, x=6 + rng.random(800)), return_counts=True)
    assert len(counts) == 8
    assert counts.max() < 240


def test_one_shift_is_not_extrapolated():
    rng, encoder = np.random.default_rng(0), FeatureEncoder(Settings())
    for shift in (0, 0, 0, 0, 0, 5):
        encoder.add_period(create_raw_period(x=shift + rng.random(500)))
    assert not encoder.schema.columns["x"].sketch.has_trend


def test_integer_columns_get_the_views_that_their_labels_support():
    rng, encoder = np.random.default_rng(0), FeatureEncoder(Settings(id="declared"))
    effects = rng.standard_normal(200)
    for day in range(4):
        count, item = rng.integers(0, 300, 4000), rng.integers(0, 200, 4000)
        labels = rng.random(4000) < expit(count / 100 - 1.5 + effects[item])
        hashes = rng.integers(-(2**63), 2**63, 4000)
        columns = {"count": count, "declared": count, "item": item, "row": 4000 * day + np.arange(4000), "hash": hashes}
        period = encoder.add_period(create_raw_period(labels, **columns))
    assert period.fields == ("count", "declared", "item", "count:8", "count:48")
    assert list(map(is_bin_field, period.fields)) == [False, False, False, True, True]
    assert [field.name for field in encoder.fields if field.is_retired] == ["count"]


def test_paper_protocol_has_no_bins():
    encoder = FeatureEncoder(Settings(protocol="paper"))
    period = encoder.add_period(create_raw_period(price=np.arange(200) / 3, views=np.arange(200) * 1000))
    assert (period.fields, period.rows.dense_features.shape) == (("price",), (200, 0))


def test_column_named_like_a_bin_field_has_its_own_ids():
    encoder = FeatureEncoder(Settings())
    period = encoder.add_period(create_raw_period(**{"x": [0.5, 1.5], "x:8": ["a", "b"]}))
    assert len(set(period.fields)) == 3


def test_vector_notations_missing_vectors_and_wrong_lengths():
    encoder = FeatureEncoder(Settings())
    encoder.add_period(create_raw_period(v=[[0.5, 1.0], [1.5, 3.0], None]))

    def lookup_weights(cells):
        return encoder.lookup_rows(pl.DataFrame({"v": cells}), len(cells)).bags.per_sample_weights * 2**0.25

    for cells in ([[2.0, 0.0]], [[2, 0]], [["2", "0"]], ["[2, 0.0]"], ["2|0"]):
        np.testing.assert_allclose(lookup_weights(cells), [2, -2], rtol=1e-6)
    for cells in ([None], [[]], [""], ["null"], [[np.nan, np.inf]]):
        assert not lookup_weights(cells).any()
    state = copy.deepcopy(encoder.schema.state_dict())
    with pytest.raises(InputError, match='"v" has a vector of length 3; expected 2'):
        encoder.add_period(create_raw_period(v=[[0.5, 1.0, 2.0]], new=[1]))
    np.testing.assert_equal(encoder.schema.state_dict(), state)


def test_lists_of_ids_are_not_vectors():
    encoder = FeatureEncoder(Settings(multi="declared"))
    pairs = [[0.5, 1.5], [2.5, 3.5]]
    encoder.add_period(create_raw_period(declared=pairs, ids=[[1.0, 2.0], [3.0, 4.0]], ragged=[[0.5], [1.5, 2.5]]))
    assert set(encoder.column_kinds.values()) == {"multi"}
