"""`--protocol paper` and the presets, from the published formats to the tables."""

import gzip

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.config import Settings
from gradcast.paper import experiment, format_markdown
from tests.logs.test_public_datasets import get_sample_path
from tests.policies.policy_fixtures import BASE_OPTIONS, encode_dataset

SMALL_OPTIONS = {"protocol": "paper", "lags": [2], "seeds": 1, "model": "fm", "dim": 4}


def test_protocol_sets_model_sizes_one_tuned_rate_and_three_seeds():
    settings = Settings.resolve(protocol="paper")
    assert (settings.optimizer, settings.hidden, settings.dropout) == ("adam", (400, 400, 400), 0.2)
    assert (settings.dim, settings.batch_size) == (24, 1024)
    log = gradcast.simulate(periods=6, rows=300)
    summary = gradcast.backtest(log, policies="iu", protocol="paper", **BASE_OPTIONS).summary
    rates = summary["policies"][0]["rates"]
    assert summary["seeds"] == 3
    assert rates.pop("fields") == {}
    assert set(rates.values()) in [{1e-2}, {1e-3}, {1e-4}, {1e-5}]


def iter_daily_ids(days):
    """Yield each day's mapping from value to training id; None stands for the out-of-vocabulary id."""
    log = pl.DataFrame(
        [(day, 0, x) for day, values in enumerate(days) for x in values], ["time", "label", "x"], orient="row"
    )
    for step, values in zip(encode_dataset(log, period="number", protocol="paper", quantity="x"), days, strict=True):
        ids = zip(step.period.order, step.period.rows.feature_ids[:, 0], strict=True)
        yield {values[row]: None if id == step.period.oov_indices[0] else id for row, id in ids}


def test_counts_above_2_fall_into_buckets_of_their_squared_logarithm():
    values = list(range(-3, 200))
    (ids,) = iter_daily_ids([values * 10])
    expected = {x: ("bucket", int(np.log(x) ** 2)) if x > 2 else x for x in values}
    assert len({(ids[x], expected[x]) for x in values}) == len(set(ids.values())) == len(set(expected.values()))


def test_value_is_out_of_vocabulary_until_seen_ten_times():
    first, second = iter_daily_ids([[0] * 10 + [1] * 9, [1]])
    assert first[1] is None
    assert None not in (first[0], second[1])


def test_criteo_1tb_is_sampled_to_a_tenth_and_scored_on_its_last_8_and_16_days(tmp_path):
    days = gradcast.simulate(shape="criteo", drift="none", periods=24, rows=500).partition_by("time", include_key=False)
    for day, rows in enumerate(days):
        text = rows.write_csv(separator="\t", include_header=False)
        (tmp_path / f"day_{day}.gz").write_bytes(gzip.compress(text.encode(), 1))
    results = experiment(tmp_path / "day_*.gz", preset="criteo-1tb", **SMALL_OPTIONS)
    assert results["rows"] == pytest.approx(1200, rel=0.02)
    assert (results["periods"], results["warmup"]) == (24, 8)
    assert "Table 1: the last 8 and 16 periods" in format_markdown(results)


@pytest.mark.parametrize(
    ("name", "preset", "scored_count"),
    [("criteo_kaggle.tsv.gz", "criteo-kaggle", 5), ("avazu_ten_days.csv.gz", "avazu", 7)],
)
def test_the_public_samples_are_learned_under_the_protocol(name, preset, scored_count):
    runs = experiment(get_sample_path(name), preset=preset, lr=0.01, batch_size=100, **SMALL_OPTIONS)["models"]["fm"]
    for run in runs.values():
        assert len(run["numbers"]) == scored_count
        assert np.mean(run["auc"]) > 0.6
