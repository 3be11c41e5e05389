"""Whole processes on the GPU and on the same machine's cores: a `lookahead` backtest, then one `update`.

python -m benchmarks.gpu_jobs [--rows 50000000] [--device cuda cpu] [--directory DIR] [more options for backtest]

Each device first runs a small job, so that no time includes the compilation of kernels.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import joblib
import polars as pl

import gradcast
from benchmarks.timing import measure_process, print_row

ROWS_PER_DAY = 1_000_000
DAYS_PER_FILE = 2
MODEL_OPTIONS = "--time time --label label --policy lookahead --model deepfm --dim 16 --hidden 400,400,400"


def write_log_file(directory: Path, index: int) -> Path:
    """Simulate a file's days with a seed of its own, so that the files can be written in parallel."""
    path = directory / f"log-{index}.parquet"
    if not path.exists():
        log = gradcast.simulate(shape="criteo", periods=DAYS_PER_FILE, rows=ROWS_PER_DAY, seed=index)
        log.with_columns(pl.col("time") + pl.duration(days=index * DAYS_PER_FILE)).write_parquet(path)
    return path


def write_log(directory: Path, row_count: int) -> list[Path]:
    """Return the files of the backtest, and then the file of the update."""
    indices = range(row_count // (ROWS_PER_DAY * DAYS_PER_FILE) + 1)
    return joblib.Parallel(-1)(joblib.delayed(write_log_file)(directory, index) for index in indices)


def measure_jobs(paths: list[Path], output_directory: Path, device: str, options: list[str]) -> list[str]:
    """Return the backtest's seconds, training seconds and logloss, and the update's seconds."""
    shutil.rmtree(output_directory, ignore_errors=True)
    arguments = *MODEL_OPTIONS.split(), *options, "--device", device, "--out", output_directory
    backtest = measure_process("-m", "gradcast", "backtest", *paths[:-1], *arguments)
    update = measure_process("-m", "gradcast", "update", output_directory / "model", paths[-1], "--device", device)
    policy = json.loads((output_directory / "results.json").read_text())["policies"][0]
    seconds = f"{backtest.seconds:.1f}", f"{policy['train_seconds']:.1f}"
    return [*seconds, f"{policy['logloss']:.5f}", f"{update.seconds:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--device", nargs="+", default=["cuda", "cpu"])
    parser.add_argument("--directory", type=Path, help="keeps the simulated log for the next run")
    parser.add_argument("--no-warm-up", action="store_true", help="if the kernels are already compiled")
    arguments, options = parser.parse_known_args()
    print("| rows | device | backtest, s | of which training | logloss | update, s |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        paths = write_log(arguments.directory or Path(directory), arguments.rows)
        for device in arguments.device:
            if not arguments.no_warm_up:
                measure_jobs(paths[:3], Path(directory, "run"), device, [*options, "--sample", "0.1"])
            print_row(f"{arguments.rows:,}", device, *measure_jobs(paths, Path(directory, "run"), device, options))


if __name__ == "__main__":
    main()
