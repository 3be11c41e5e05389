import numpy as np
import polars as pl
import pytest

import gradcast

OPTIONS = {"time": "time", "label": "label", "lr": 0.1, "model": "fm", "jobs": 1}
LOG = gradcast.simulate(periods=4, rows=200)


@pytest.mark.parametrize("name", ["^s.*$", "*", "^($"])
def test_group_and_slice_names_are_literal(name, tmp_path):
    def run_backtest(log, column):
        options = {"group": column, "slice": column, "out": tmp_path}
        return gradcast.backtest(log, policies="iu", **OPTIONS | options).summary["policies"][0]

    actual = run_backtest(LOG.hstack([LOG["site"].alias(name)]), name)
    assert actual["group_auc"] is not None
    assert {row["column"] for row in actual["slices"]} == {name}
    expected = run_backtest(LOG, "site")
    assert [row["rows"] for row in actual["slices"]] == [row["rows"] for row in expected["slices"]]


def test_results_have_one_entry_per_column():
    log = LOG.select("time", "label", "site", price=pl.Series(np.random.default_rng(0).lognormal(size=len(LOG))))
    summary = gradcast.backtest(log, policies="lookahead", **OPTIONS).summary
    assert sorted(field["name"] for field in summary["fields"]) == ["price", "site"]
    assert sorted(summary["policies"][0]["reliance"]["fields"]) == ["price", "site"]
