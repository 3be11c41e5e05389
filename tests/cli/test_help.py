import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from gradcast.config import HELP_GROUPS


@pytest.fixture
def read_help(run_command, monkeypatch):
    """Return a function that returns a command's help as a dict from panel title to panel text."""
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)  # no line wraps
    monkeypatch.setattr("typer.rich_utils.FORCE_TERMINAL", False)  # no colors, even in CI

    def read(command):
        exit_code, stdout, _ = run_command(f"{command} --help")
        assert exit_code == 0
        return dict(re.findall(r"╭─ (.+?) ─+╮(.*?)╰", stdout, re.DOTALL))

    return read


def test_version_is_the_installed_version(run_command):
    assert run_command("--version") == (0, f"gradcast {version('gradcast')}\n", "")


def test_commands_are_grouped(read_help):
    panels = read_help("")
    daily_commands = re.findall(r"^│ (\w+)", panels["Daily job"], re.MULTILINE)
    assert daily_commands == ["update", "status", "promote", "rollback", "report"]
    assert "paper" in panels["Research"]


def test_each_setting_is_in_its_group_and_the_paper_options_are_separate(read_help):
    panels = read_help("update")
    for name in HELP_GROUPS.keys() - {"rates"}:
        assert f"│ --{name.replace('_', '-')} " in panels[HELP_GROUPS[name]]
    assert "--generator-at" in panels["Paper reproduction"]
    assert list(panels).index("Paper reproduction") > list(panels).index("Policy")


def test_defaults_and_metavars_are_shown(read_help):
    panels = read_help("backtest")
    assert "[default: boosted, lookahead, iu, bu-3, fgd-3, frozen]" in panels["Options"]
    assert re.search(r"--hidden +A,B,\.\.\. .*\[default: 64,64\]", panels["Model"])
    assert re.search(r"--label +COL ", panels["Log"])


def test_help_imports_no_heavy_library_and_a_default_backtest_no_torch():
    script = """
import sys, gradcast.cli
for arguments in (["--help"], ["backtest", "--help"], ["--version"]):
    gradcast.cli.app(arguments, standalone_mode=False)
assert not {"numba", "polars", "numpy", "torch"} & set(sys.modules)
gradcast.backtest(gradcast.simulate(periods=6, rows=100), time="time", label="label", lr=0.1)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
