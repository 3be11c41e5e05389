"""The history page, and the commands that lead to it."""

import polars as pl
import pytest
from typer.testing import CliRunner

import gradcast
from gradcast.cli import app
from tests.daily.simulated_days import OPTIONS, format_day, get_day, get_days, get_timestamped_day

MARKUP = "<script>alert(1)</script>"


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_page_shows_the_history_and_escapes_names(tmp_path):
    model, rows_path, page_path = tmp_path / "model", tmp_path / "rows.parquet", tmp_path / "pages/history.html"
    log = get_days(14).rename({"site": MARKUP})
    gradcast.update(model, log.head(3000), **OPTIONS)
    log.head(3300).write_parquet(rows_path)
    run_command("update", model, rows_path, "--no-promote", "--lr", "0.05")
    run_command("promote", model)
    gradcast.update(model, log.head(3900), promote=False)
    for _ in range(2):
        with pytest.raises(gradcast.Stopped):
            gradcast.update(model, log.tail(300).with_columns(label=pl.lit(0)), promote=False)
    status = gradcast.status(model)
    assert [event["kind"] for event in status["events"]] == ["update", "candidate", "promote", "candidate", "stop"]
    assert status["comparison"]["sentence"] in run_command("status", model)

    run_command("report", model, "--out", page_path)
    page = page_path.read_text()
    assert "<script" not in page
    for text in ("&lt;script&gt;", status["comparison"]["sentence"], f"The gate stopped {format_day(13)}", "--lr"):
        assert text in page


@pytest.mark.parametrize("rows", [get_timestamped_day(0).head(100), get_day(0)], ids=["unfinished", "one period"])
def test_page_of_a_new_directory(tmp_path, rows):
    gradcast.update(tmp_path / "model", rows, **OPTIONS)
    assert "No stop is recorded" in gradcast.write_report(tmp_path / "model", tmp_path / "page.html").read_text()
    with pytest.raises(gradcast.InputError, match=r"ends in \.html"):
        gradcast.write_report(tmp_path / "model", tmp_path / "model/catalog.json")
