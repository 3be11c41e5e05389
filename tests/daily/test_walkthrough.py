"""Run the commands of docs/daily-job.md exactly as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import polars as pl

import gradcast
from benchmarks.server_process import run_server

PAGE = (Path(__file__).parents[2] / "docs" / "daily-job.md").read_text()


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_documented_backtest_cron_line_and_server_work_together(tmp_path):
    (project_directory := tmp_path / "clicks").mkdir()
    environment = os.environ | {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    def run_shell(script, directory=project_directory):
        result = subprocess.run(["sh", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "44,000 rows learned through 2024-01-22" in run_shell("".join(find_code_blocks("sh")))
    assert pl.read_csv(project_directory / "scored.csv")["p"].is_between(0, 1).sum() == 44_000

    cron_command = find_code_blocks("crontab")[0].split(maxsplit=5)[5]
    serve_command, curl_command = find_code_blocks("console")[0].splitlines()
    body = re.search(r"-d '(.*)'", curl_command)[1]
    log = gradcast.simulate(periods=24, rows=2000)
    with run_server(project_directory / serve_command.split()[3]) as server:  # on a free port
        log.head(46_000).write_parquet(project_directory / "simulated.parquet")
        assert run_shell(cron_command, tmp_path) == ""
        server.wait_for_health(version=4)
        expected = gradcast.Learner.load(project_directory / "run" / "model").predict(json.loads(body)["rows"])
        assert server.post_predict(body) == (200, {"p": expected.tolist(), "version": 4})

    log.head(46_100).write_parquet(project_directory / "simulated.parquet")
    assert 'the gate stopped 2024-01-24 at its check "rows"' in run_shell(cron_command, tmp_path)
