"""What the commands print, and which files they refuse to replace."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gradcast

SIMULATE = "simulate --periods=3 --rows=200"
OPTIONS = "--time=time --label=label --model=fm --lr=0.1 --threads=1 --policy=iu --warmup=1"


@pytest.mark.parametrize("name", ["clicks.parquet", "clicks.csv"])
def test_simulate_replaces_only_its_own_unchanged_output(run_command, name):
    assert [run_command(f"{SIMULATE} --out={name} --seed={seed}")[0] for seed in range(2)] == [0, 0]
    Path(name).write_bytes(content := Path(name).read_bytes() + b"\n")
    exit_code, _, stderr = run_command(f"{SIMULATE} --out={name}")
    assert (exit_code, "--overwrite" in stderr, Path(name).read_bytes()) == (2, True, content)
    assert run_command(f"{SIMULATE} --out={name} --overwrite")[0] == 0


def test_export_does_not_replace_a_log_behind_a_symlink(run_command):
    Path("clicks.csv").write_text("time,label\n")
    Path("model.onnx").symlink_to("clicks.csv")
    exit_code, _, stderr = run_command("export model --out=model.onnx")
    assert (exit_code, "is not an ONNX model" in stderr) == (2, True)


def test_control_characters_in_errors_and_log_records_are_escaped(caplog):
    name = "é\x1b[2J\x9b\r\n\u202e\udcff"
    logging.getLogger("gradcast").warning("column %s", name)
    expected = r"column é\x1b[2J\x9b\r\n\u202e\udcff"
    assert [str(gradcast.InputError(f"column {name}")), *caplog.messages] == [expected, expected]


def test_control_characters_in_names_do_not_reach_the_terminal(run_command):
    log = gradcast.simulate(periods=3, rows=200, truth=True).rename({"true_p": "p\x1b[2j"})
    log.with_row_index("row\x1b[2j").write_parquet("log\x1b[2j.parquet")
    for command in (f"backtest log\x1b[2j.parquet {OPTIONS} --baseline=p\x1b[2j --out=run\x1b[2j", "status x\x1b[2j"):
        output = "".join(run_command(command)[1:])
        assert "\x1b[2j" not in output
        assert r"\x1b[2j" in output


@pytest.mark.parametrize(("platform", "expected"), [("linux", "1"), ("darwin", None)])
def test_huge_pages_are_requested_only_on_linux(run_command, monkeypatch, platform, expected):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", platform)
    run_command("--version")
    assert os.environ.get("POLARS_THP") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="uses a file size limit")
def test_failed_write_prints_one_message(tmp_path):
    gradcast.simulate(periods=3, rows=200).write_parquet(tmp_path / "log.parquet")
    command = f'ulimit -f 4; exec "$0" -B -m gradcast backtest log.parquet {OPTIONS} --out=run'
    process = subprocess.run(["sh", "-c", command, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("File too large")) == (1, 1)
    assert "Traceback" not in process.stderr
