"""Batch prediction to CSV and Parquet files."""

import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import InputError, write_predictions
from tests.export.onnx_runner import run_onnx

ROWS = pl.DataFrame({"user": [2, 1, 9], "site": ["a", "b", None]})
every_format = pytest.mark.parametrize("suffix", [".csv", ".parquet"])


@pytest.fixture(scope="module")
def learner():
    rows = [{"day": 1, "user": i % 4, "site": "ab"[i % 3 == 0], "label": i % 4 == 1} for i in range(60)]
    return gradcast.Learner(time="day", label="label", policy="iu", lr=0.3, batch_size=8).update(rows)


def write_and_read(learner, data, out, **options):
    write_predictions(learner, data, out, **options)
    return pl.read_parquet(out) if out.suffix == ".parquet" else pl.read_csv(out, infer_schema=False)


def test_predict_and_export_commands_read_a_model_directory(learner, tmp_path):
    learner.save(tmp_path / "model")
    (tmp_path / "rows.txt").write_bytes("2;a\n1;é\n".encode("cp1252"))
    rows = pl.DataFrame({"user": [2, 1], "site": ["a", "é"]})
    for command in (
        "predict model rows.txt --header user,site --encoding cp1252 --out p.parquet",
        "export model --out m.onnx --integer user",
    ):
        subprocess.run([sys.executable, "-m", "gradcast", *command.split()], cwd=tmp_path, check=True)
    assert pl.read_parquet(tmp_path / "p.parquet").equals(rows.cast(pl.String).with_columns(p=learner.predict(rows)))
    np.testing.assert_allclose(run_onnx(tmp_path / "m.onnx", rows), learner.predict(rows), atol=1e-6)


@every_format
def test_inputs_with_different_schemas_are_unified(learner, suffix, tmp_path):
    first = ROWS.with_columns(user=pl.Series([2, 1, 2**60 + 1]), count=pl.lit(1, pl.Int8), note=None)
    second = pl.DataFrame({"site": ["b"], "count": 300, "user": 2.0, "note": {"a": [1]}, "more": "x"})
    table = write_and_read(learner, [first, ROWS.clear(), second], tmp_path / f"p{suffix}")
    assert table.columns == ["user", "site", "count", "note", "more", "p"]
    assert table["user"].to_list() == ["2", "1", str(2**60 + 1), "2.0"]
    assert table["count"].cast(int).to_list() == [1, 1, 1, 300]
    assert table["more"].to_list() == [None, None, None, "x"]
    assert table["p"].cast(float).to_list() == learner.predict([first, second]).tolist()
    assert [path.name for path in tmp_path.iterdir()] == [f"p{suffix}"]


def test_nested_and_binary_values_become_text_in_csv(learner, tmp_path):
    cells = {"tags": [1, 2], "pairs": [{"id": "é"}], "raw": b"\xff", "wait": timedelta(1), "on": date(2024, 1, 2)}
    rows = pl.DataFrame([{"user": 2, "site": "a"} | cells])
    row = write_and_read(learner, rows, tmp_path / "p.csv").row(0)
    assert row[2:-1] == ("1|2", '[{"id": "é"}]', "ff", "P1D", "2024-01-02")
    assert write_and_read(learner, rows, tmp_path / "p.parquet").drop("p").equals(rows)


def test_spreadsheet_formulas_are_escaped_in_csv(learner, tmp_path, caplog):
    formulas, plain = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"], ["-5", "+1.5e-3", "-", "-1|2", "a=b", None]
    rows = pl.DataFrame({"user": 2, "site": formulas + plain}).with_columns(
        pl.col("site").cast(pl.Categorical).alias("=kind"), tags=pl.concat_list("site")
    )
    table = write_and_read(learner, rows, tmp_path / "p.csv")
    for name in ("site", "'=kind", "tags"):
        assert table[name].to_list()[:-1] == [f"'{cell}" for cell in formulas] + plain[:-1]
    assert '"=kind", "site", "tags" as formulas' in caplog.text
    assert write_and_read(learner, rows, tmp_path / "p.csv", verbatim=True)["=kind"].to_list() == formulas + plain
    assert write_and_read(learner, rows, tmp_path / "p.parquet")["site"].to_list() == formulas + plain


def test_input_column_p_is_renamed(learner, tmp_path):
    once = write_and_read(learner, ROWS.with_columns(P=0.5), tmp_path / "1.parquet")
    twice = write_and_read(learner, tmp_path / "1.parquet", tmp_path / "2.parquet")
    assert twice.columns == ["user", "site", "p_input", "p_input_input", "p"]
    assert twice["p_input"].to_list() == [0.5] * 3
    assert twice["p"].to_list() == once["p"].to_list() == learner.predict(ROWS).tolist()


def test_columns_option_selects_output_columns(learner, tmp_path):
    assert write_and_read(learner, ROWS, tmp_path / "p.csv", columns=["Site"]).columns == ["site", "p"]
    assert write_and_read(learner, ROWS, tmp_path / "p.csv", columns=["p"]).shape == (3, 1)
    with pytest.raises(InputError, match='--columns names "item"'):
        write_predictions(learner, ROWS, tmp_path / "p.csv", ["item"])


@every_format
@pytest.mark.parametrize(("text", "columns"), [("user,site\n", ["user", "site", "p"]), ("", ["p"])])
def test_empty_input_gives_empty_output(learner, suffix, text, columns, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    table = write_and_read(learner, tmp_path / "rows.csv", tmp_path / f"p{suffix}")
    assert (table.columns, len(table)) == (columns, 0)


def test_input_is_never_overwritten(learner, tmp_path):
    ROWS.write_csv(rows := tmp_path / "rows.csv")
    (link := tmp_path / "link.csv").symlink_to(rows)
    for data, out in ((rows, rows), (tmp_path, rows), (rows, link)):
        with pytest.raises(InputError, match="one of the inputs"):
            write_predictions(learner, data, out)
    assert pl.read_csv(rows).equals(ROWS)


@every_format
def test_error_in_a_later_batch_preserves_the_previous_output(learner, suffix, tmp_path):
    (out := tmp_path / f"p{suffix}").write_text("yesterday's")
    with pytest.raises(InputError, match='no column "site"'):
        write_predictions(learner, [ROWS, ROWS, ROWS.drop("site")], out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["yesterday's"]


@pytest.mark.parametrize(("name", "cause"), [("p.txt", "end the name in"), ("no/p.csv", "there is no directory")])
def test_invalid_output_path_raises_input_error(learner, name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        write_predictions(learner, ROWS, tmp_path / name)


def test_out_of_vocabulary_column_logs_a_warning(learner, tmp_path, caplog):
    write_predictions(learner, pl.DataFrame({"user": range(20), "site": "A"}), tmp_path / "p.csv")
    assert caplog.messages == ['Every value of "site" in the first 20 rows is out of vocabulary; the first is "A".']
