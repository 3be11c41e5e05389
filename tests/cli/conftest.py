import logging
import sys

import pytest

from gradcast.cli import main


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Return a function that runs a gradcast command line in `tmp_path`, and returns (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("gradcast")  # `main` configures it for the whole process, so restore it afterwards
    monkeypatch.setattr(logger, "handlers", [])
    original_level = logger.level

    def run(command_line):
        monkeypatch.setattr(sys, "argv", ["gradcast", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    yield run
    logger.setLevel(original_level)
