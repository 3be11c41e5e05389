"""`gradcast paper`: its output files, and the agreement of its tables with a backtest."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import gradcast
from gradcast.cli import app
from gradcast.paper import experiment, format_markdown
from gradcast.paper.tables import RANDOM_GENERATOR, MetricColumn

OPTIONS = {"time": "time", "label": "label", "hidden": "16"}


def parse_cells(text, table_number):
    """Return the cells of a Markdown table, by row name and column heading."""
    lines = re.search(rf"## Table {table_number}:.*\n\n((?:\|.*\n)+)", text)[1].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def test_command_writes_four_tables_and_the_figure(tmp_path):
    log = gradcast.simulate(drift="weekly", periods=24, rows=150)
    log.write_parquet(tmp_path / "log.parquet")
    options = [f"--{name}={value}" for name, value in (OPTIONS | {"lags": 3, "lr": 0.1, "seeds": 2}).items()]
    result = CliRunner().invoke(app, ["paper", str(tmp_path / "log.parquet"), "--out", str(tmp_path), *options])
    assert result.exit_code == 0, result.output
    text, results = (tmp_path / "tables.md").read_text(), json.loads((tmp_path / "paper.json").read_text())
    assert text == format_markdown(results)
    assert text in result.stdout
    assert list(parse_cells(text, 1)) == list(parse_cells(text, 2)) == ["iu", "bu-3", "spmf-3", "asmg-3", "fgd-3"]
    assert list(parse_cells(text, 4)) == ["FM", "DeepFM"]
    assert parse_cells(text, 3)["fgd-3"].keys() == parse_cells(text, 1)["fgd-3"].keys()

    for name, policy, extra_options in (("iu", "iu", {}), (RANDOM_GENERATOR, "fgd-3", {"generator_at": "random"})):
        for window_size in (8, 16):
            options = OPTIONS | extra_options | {"model": "deepfm", "lr": 0.1, "seeds": 2, "warmup": 24 - window_size}
            (summary,) = gradcast.backtest(log, policies=policy, **options).summary["policies"]
            cell = parse_cells(text, 1 if name == "iu" else 3)[name][f"DeepFM logloss-{window_size}"]
            assert cell.strip("*\\") == f"{100 * summary['logloss']:.2f} ± {100 * summary['logloss_std']:.2f}"

    figure = ElementTree.parse(tmp_path / "figure3.svg")
    assert len(figure.findall(".//{*}circle")) == 2 * 23


def test_log_too_short_for_table_1_still_produces_the_other_tables(tmp_path):
    log = gradcast.simulate(periods=2, rows=100)
    text = format_markdown(experiment(log, lags=[2], model="fm", out=tmp_path, **OPTIONS))
    assert "This needs 8 periods after warm-up, and the log has 1." in text
    assert list(parse_cells(text, 2)["iu"]) == ["FM AUC", "FM logloss"]


@pytest.mark.parametrize("options", [{"lags": [0]}, {"seeds": 0}, {"generator_at": "random"}], ids=str)
def test_invalid_options_are_rejected_before_the_log_is_read(options):
    with pytest.raises(gradcast.InputError, match=r"must be from|--seeds|Table 3"):
        experiment("no such file.csv", **OPTIONS | options)


def test_best_cell_is_bold_and_starred_only_if_significant():
    noise = np.random.default_rng(0).normal(0, 0.01, 20)
    noise -= noise.mean()
    series = {"low": 0.5 + noise, "middle": 0.6 - noise, "high": 0.601 + noise}
    runs = {name: {"auc": [values], "logloss": [values], "numbers": range(20)} for name, values in series.items()}
    results = {"models": {"fm": runs}, "last": 19, "periods": 20}
    assert MetricColumn("fm", "logloss").format_cells(results, list(series)) == ["**50.00**\\*", "60.00", "60.10"]
    assert MetricColumn("fm", "auc").format_cells(results, list(series)) == ["50.00", "60.00", "**60.10**"]
