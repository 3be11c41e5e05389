import errno

import polars as pl
import pytest

import gradcast
from gradcast.paper import experiment

OPTIONS = {"time": "time", "label": "label", "lr": 0.1, "model": "fm"}
*HISTORY, TODAY = gradcast.simulate(periods=7, rows=100).partition_by("time")


def run_backtest(out, policies="iu", **options):
    return gradcast.backtest(pl.concat(HISTORY), out=out, policies=policies, **OPTIONS | options)


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_second_backtest_replaces_all_of_the_first(tmp_path):
    run_backtest(tmp_path, save_predictions=True)
    assert list_names(tmp_path) == {"results.json", "report.html", "config.toml", "model", "predictions.parquet"}
    run_backtest(tmp_path, "bu-2")
    assert list_names(tmp_path) == {"results.json", "report.html", "config.toml", "model"}
    assert gradcast.Learner.load(tmp_path / "model").settings.policy == "bu-2"
    run_backtest(tmp_path, "ideal")
    assert list_names(tmp_path) == {"results.json", "report.html"}


def test_a_log_that_ends_within_a_period_can_be_backtested_again(tmp_path):
    log = pl.concat(HISTORY).with_columns(pl.col("time").cast(pl.Datetime) + pl.duration(minutes=pl.col("user") % 1440))
    for policy in ("iu", "bu-2", "iu"):
        gradcast.backtest(log.sort("time")[:-50], out=tmp_path, policies=policy, **OPTIONS)
        assert gradcast.Learner.load(tmp_path / "model").settings.policy == policy


def test_files_that_no_backtest_wrote_are_kept(tmp_path):
    for name in ("predictions.parquet", "config.toml"):
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        run_backtest(tmp_path, "ideal")
    assert [(tmp_path / name).read_text() for name in ("predictions.parquet", "config.toml")] == ["mine", "mine"]


@pytest.mark.parametrize("policies", ["iu", "ideal"])
@pytest.mark.parametrize("from_a_backtest", [True, False])
def test_a_model_that_was_updated_is_not_overwritten(tmp_path, from_a_backtest, policies):
    learner = run_backtest(tmp_path if from_a_backtest else None).learner
    learner.update(TODAY).save(tmp_path / "model")
    before = read_files(tmp_path)
    with pytest.raises(gradcast.InputError, match="a daily job may depend on it"):
        run_backtest(tmp_path, policies)
    assert read_files(tmp_path) == before


def test_an_invalid_model_directory_is_rejected_before_the_log_is_read(tmp_path):
    (tmp_path / "model").write_text("mine")
    with pytest.raises(gradcast.InputError, match="is not a model directory"):
        gradcast.backtest(tmp_path / "absent.csv", out=tmp_path, **OPTIONS)


def test_a_spilled_winner_is_saved_like_one_in_memory(tmp_path, monkeypatch):
    log = gradcast.simulate(periods=6, rows=300)

    def read_versions(name):
        options = {"time": "time", "label": "label", "lr": 0.1, "policies": ["lookahead", "frozen"]}
        gradcast.backtest(log, out=tmp_path / name, **options)
        return [path.read_bytes() for path in sorted((tmp_path / name / "model" / "versions").iterdir())]

    expected = read_versions("small")
    monkeypatch.setattr("gradcast.training.dataset.MAX_IN_MEMORY_IDS", 1000)
    assert len(expected) == 2
    assert read_versions("large") == expected


@pytest.mark.parametrize("name", ["results.json", "report.html", "config.toml", "predictions.parquet"])
@pytest.mark.parametrize("follows_backtest", [True, False])
def test_a_foreign_or_modified_file_is_refused_before_the_log_is_read(tmp_path, name, follows_backtest):
    if follows_backtest:
        run_backtest(tmp_path, save_predictions=True)
    (tmp_path / name).write_text("{}")
    before = read_files(tmp_path)
    with pytest.raises(gradcast.InputError, match=r"would be replaced|a daily job may depend on it"):
        gradcast.backtest(tmp_path / "absent.csv", out=tmp_path, save_predictions=True, **OPTIONS)
    assert read_files(tmp_path) == before


def test_stale_names_that_hold_other_files_are_not_deleted(tmp_path):
    run_backtest(tmp_path, save_predictions=True)
    paths = [tmp_path / name for name in ("predictions.parquet", "config.toml", "model/model.onnx")]
    for path in paths:
        path.write_text("mine")
    run_backtest(tmp_path, "ideal")
    assert set(read_files(tmp_path)) == {*paths, tmp_path / "results.json", tmp_path / "report.html"}


@pytest.mark.parametrize("target", ["gradcast.backtesting.result.write_tables", "gradcast.Learner.save"])
def test_a_failed_write_leaves_the_earlier_results_whole(tmp_path, monkeypatch, target):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_backtest(tmp_path, save_predictions=True)
    before = read_files(tmp_path)
    result = run_backtest(None, "bu-2", save_predictions=True)
    monkeypatch.setattr(target, raise_disk_full)
    with pytest.raises(OSError, match="earlier ones are unchanged: No space left"):
        result.save(tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["paper.json", "tables.md", "figure3.svg"])
def test_paper_refuses_to_replace_a_foreign_file(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(gradcast.InputError, match=f"{name} would be replaced"):
        experiment(tmp_path / "absent.csv", out=tmp_path, **OPTIONS)
