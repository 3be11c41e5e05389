import json
import re

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, ndcg_score

import gradcast
from gradcast.cli.terminal import print_results
from gradcast.evaluation.descriptions import describe_policy
from gradcast.evaluation.summary import BacktestSummary
from gradcast.policies.registry import POLICIES

OPTIONS = {"time": "time", "label": "label", "lr": 0.1, "model": "fm", "warmup": 3, "policies": "iu"}
LOG = gradcast.simulate(periods=8, rows=200, truth=True).with_columns(day=pl.col("time").dt.day() - 1)
PLAIN, DAY = LOG.drop("true_p", "day"), pl.col("day")


def run_backtest(log, **options):
    return gradcast.backtest(log.drop("day", strict=False), **OPTIONS | options)


def compute_mean_loss(table, column):
    return np.mean([log_loss(day["label"], day[column], labels=[0, 1]) for day in table.partition_by("day")])


def test_results_json_has_its_fixed_keys_and_the_one_verdict(tmp_path, capsys):
    result = run_backtest(PLAIN, policies="iu,bu-2", seeds=3, out=tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text())
    policy = saved["policies"][1]
    assert saved["rows"] == 1600
    assert {"name", "logloss", "auc", "train_seconds", "periods"} <= policy.keys()
    assert {"start", "rows", "logloss", "auc", "lag_weights"} <= policy["periods"][0].keys()
    print_results(BacktestSummary.model_validate(result.summary), tmp_path)
    assert saved["verdict"]["sentence"] == result.verdict
    assert result.verdict in capsys.readouterr().out
    assert result.verdict.replace("'", "&#39;") in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_summary_omits_the_keys_that_do_not_apply():
    summary = run_backtest(PLAIN).summary
    (policy,) = summary["policies"]
    assert not {"baseline", "written"} & summary.keys()
    assert not {"group_auc", "slices", "reliance", "replay_share", "diagnostics"} & policy.keys()
    assert not {"group_auc", "lag_weights", "logloss_on_baseline_rows"} & policy["periods"][0].keys()
    assert policy["gain"] is policy["logloss_std"] is None
    assert BacktestSummary.model_validate(summary).to_dict() == summary


def test_the_standard_deviation_is_that_of_separate_runs():
    losses = [run_backtest(PLAIN, seed=seed).summary["policies"][0]["logloss"] for seed in range(3)]
    (policy,) = run_backtest(PLAIN, seeds=3).summary["policies"]
    assert (policy["logloss"], policy["logloss_std"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))


def test_a_baseline_is_scored_and_never_a_feature():
    summary = run_backtest(LOG, baseline="true_p").summary
    assert summary["baseline"]["logloss"] == pytest.approx(compute_mean_loss(LOG.filter(DAY >= 3), "true_p"))
    assert summary["policies"][0]["logloss"] == run_backtest(PLAIN).summary["policies"][0]["logloss"]
    assert summary["verdict"]["outcome"] == "worse"


@pytest.mark.parametrize("as_csv", [False, True])
def test_a_baseline_with_gaps_is_compared_on_the_rows_that_it_has(tmp_path, as_csv):
    log = LOG.with_columns(pl.when(DAY >= 4, pl.col("slot") > 0).then("true_p"))
    log.drop("day").write_csv(tmp_path / "log.csv")
    data = tmp_path / "log.csv" if as_csv else log.drop("day")
    result = gradcast.backtest(data, baseline="true_p", slice="slot", save_predictions=True, out=tmp_path, **OPTIONS)
    common_rows = log.with_row_index("row").join(result.predictions, on="row").drop_nulls("true_p")
    gain = result.summary["policies"][0]["gain"]
    assert gain["mean"] == pytest.approx(
        1 - compute_mean_loss(common_rows, "p") / compute_mean_loss(common_rows, "true_p")
    )
    assert gain["periods"] == 4
    assert f"{len(common_rows)} of the 1,000 scored rows" in result.summary["verdict"]["caveats"][0]


def test_a_baseline_of_0_and_1_has_a_finite_loss_and_a_caveat():
    log = LOG.with_columns(pl.col("true_p").round())
    wrong_count = len(log.filter(DAY >= 3, pl.col("true_p") != pl.col("label")))
    summary = run_backtest(log, baseline="true_p").summary
    assert summary["baseline"]["logloss"] == pytest.approx(31 * wrong_count / 1000)
    assert f"wrong, in {wrong_count} of its rows" in summary["verdict"]["caveats"][0]


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (pl.when(DAY < 3).then(0.5), {"baseline": "true_p"}, "is empty in every row"),
        (pl.col("label"), {"baseline": "true_p"}, "equals the label"),
        (DAY < 3, {"weight": "true_p"}, "no row after warm-up has any weight"),
    ],
)
def test_a_log_that_cannot_be_scored_is_rejected(column, options, message):
    with pytest.raises(gradcast.InputError, match=message):
        run_backtest(LOG.with_columns(true_p=column), **options)


EDGE_CASES = {
    "weightless periods": (LOG.with_columns(w=~DAY.is_in([3, 5, 7])), {"weight": "w"}),
    "one period with weight": (LOG.with_columns(w=DAY.is_in([0, 5])), {"weight": "w"}),
    "one-class periods": (LOG.with_columns(label=pl.when(DAY > 5).then("label").otherwise(DAY % 2)), {}),
    "no positives": (LOG.with_columns(label=0), {}),
    "empty periods": (LOG.filter(~DAY.is_in([2, 3, 5])), {}),
    "one scored period": (LOG, {"warmup": 7}),
    "one row a period": (LOG.gather_every(200), {}),
    "late labels": (LOG, {"label_delay": 4}),
    "hours": (LOG.with_columns(time=pl.datetime(2024, 1, 1, DAY)), {"period": "1h"}),
    "only a control": (LOG, {"policies": "constant"}),
    "nothing to deploy": (LOG, {"policies": "ideal"}),
}


@pytest.mark.parametrize("baseline", [{"baseline": "true_p"}, {"ignore": "true_p"}], ids=["baseline", "none"])
@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_edge_cases_give_a_table_and_a_report_without_undefined_values(tmp_path, capsys, case, baseline):
    log, options = EDGE_CASES[case]
    options = {"policies": "lookahead,iu,fgd-linear-2,frozen", "group": "user", "slice": "slot"} | baseline | options
    result = run_backtest(log, seeds=2, out=tmp_path, **options)
    print_results(BacktestSummary.model_validate(result.summary), tmp_path)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert result.verdict[:20] in text
        assert not re.search(r"\b(nan|inf|None)\b", text)


def test_a_period_that_the_gate_would_stop_is_listed(tmp_path, capsys):
    log = gradcast.simulate(periods=14, rows=1000)
    result = run_backtest(log.with_columns(pl.col("label") * (pl.col("time").dt.day() != 12)), out=tmp_path)
    print_results(BacktestSummary.model_validate(result.summary), None)
    assert "stopped at:\n  2024-01-12" in capsys.readouterr().out
    assert "<tr><th>2024-01-12</th>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_gate_messages_are_escaped(tmp_path, capsys):
    result = run_backtest(PLAIN)
    result.summary["gate"] = [{"start": "2024-01-05", "check": "columns", "message": "<i>\x1b[2J[red] is empty"}]
    result.save(tmp_path)
    print_results(BacktestSummary.model_validate(result.summary), None)
    assert r"2024-01-05  <i>\x1b[2J[red] is empty" in capsys.readouterr().out
    assert "&lt;i&gt;" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_ranking_metrics_are_reported_with_a_group(tmp_path, capsys):
    result = run_backtest(PLAIN, group="device", ndcg_k=3, save_predictions=True, out=tmp_path)
    assert result.table.columns[-3:] == ["group_auc", "ndcg", "mrr"]
    scored = PLAIN.with_row_index("row").join(result.predictions, on="row")
    lists = scored.filter(pl.col("time").dt.day() == 4).partition_by("device")
    expected = [ndcg_score([rows["label"]], [rows["p"]], k=3) for rows in lists if rows["label"].n_unique() == 2]
    assert result.summary["policies"][0]["periods"][0]["ndcg"] == pytest.approx(np.mean(expected))
    print_results(BacktestSummary.model_validate(result.summary), None)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "NDCG@3" in text
        assert f"{result.summary['policies'][0]['mrr']:.4f}" in text


def test_the_cost_and_the_policy_descriptions_are_reported(tmp_path, capsys):
    summary = run_backtest(PLAIN, policies="bu-2", lr=None, out=tmp_path).summary
    cost = summary["cost"]
    assert min(cost.values()) > 0
    assert cost["read_seconds"] + cost["tune_seconds"] + cost["replay_seconds"] < cost["total_seconds"] + 0.01
    version_bytes = max(path.stat().st_size for path in (tmp_path / "model/versions").iterdir())
    assert cost["model_bytes"] == pytest.approx(version_bytes, rel=0.25)
    print_results(BacktestSummary.model_validate(summary), None)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "trains on the last 2 periods" in text
        assert "tuning" in text


def test_every_built_in_policy_has_a_description():
    assert "a custom policy" not in {describe_policy(name.replace("-b", "-3"), None) for name in POLICIES}


def test_the_default_policies_omit_boosted_if_lightgbm_cannot_be_loaded(monkeypatch, caplog):
    def raise_load_error():
        raise gradcast.InputError("the policy `boosted` cannot load LightGBM")

    assert run_backtest(PLAIN, policies=None).summary["settings"]["policy"][:2] == ["boosted", "lookahead"]
    monkeypatch.setattr("gradcast.policies.boosted.trees.import_lightgbm", raise_load_error)
    assert run_backtest(PLAIN, policies=None).summary["settings"]["policy"][:2] == ["lookahead", "iu"]
    assert "cannot load LightGBM" in caplog.text


def test_open_periods_are_marked_and_left_out_of_the_verdict(tmp_path, capsys):
    log = PLAIN.with_columns(
        known=pl.when(pl.col("label") == 1).then(pl.col("time") + pl.duration(days=pl.col("slot") % 3))
    )
    result = run_backtest(log, policies="iu,frozen", label_time="known", label_window="2d", out=tmp_path)
    policy, late_labels = result.summary["policies"][0], result.summary["late_labels"]
    closed_losses = [period["logloss"] for period in policy["periods"] if "is_open" not in period]
    assert [period["start"] for period in policy["periods"] if "is_open" in period] == late_labels["open_periods"]
    assert (len(closed_losses), policy["gain"]["periods"]) == (3, 3)
    assert policy["logloss"] == pytest.approx(np.mean(closed_losses))
    print_results(BacktestSummary.model_validate(result.summary), None)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "Half of the positives are known" in text
    with pytest.raises(gradcast.InputError, match="none has final labels"):
        run_backtest(log, label_time="known", label_window="6d")
