"""The part `files` of benchmarks.speed: whole processes, from a file to a model and to predictions."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

import gradcast
from benchmarks.baselines import xlearn_runner
from benchmarks.threads import UPDATE_OPTIONS
from benchmarks.timing import measure_process

run_cli = partial(measure_process, "-m", "gradcast")
# Its fastest settings, and the default optimizer with a table large enough for these ids.
VOWPAL_WABBIT_OPTIONS = {"plain SGD, 18 bits": "--sgd -b 18 -l 0.5", "adaptive, 24 bits": "-b 24 -l 0.1"}


def run_vowpal_wabbit(options):
    return measure_process("-c", f"import vowpalwabbit; vowpalwabbit.Workspace('--quiet {options}').finish()")


def compare_files(benchmarks, row_count=5_000_000):
    """Print the rows. `benchmarks` is the `SpeedBenchmarks` that has the directory, the workloads and the peers."""
    workload, directory = benchmarks.get_workload(row_count, 39), benchmarks.directory
    tsv_path, tsv_test_path = workload.write_tsv()
    vw_path, vw_test_path = workload.write_vw()
    svm_path, _ = workload.write_libsvm()
    workload.log[:row_count].write_parquet(parquet_path := Path(f"{workload.path_stem}.parquet"))

    def train_gradcast(path):
        shutil.rmtree(directory / "model", ignore_errors=True)
        measurement = run_cli("update", directory / "model", path, *UPDATE_OPTIONS.split())
        p = gradcast.Learner.load(directory / "model").predict(tsv_test_path)
        return measurement._replace(logloss=workload.compute_test_logloss(p))

    def train_vowpal_wabbit(options, model_path):
        loss_options = "--loss_function logistic --link logistic --holdout_off"
        measurement = run_vowpal_wabbit(f"{loss_options} {options} -d {vw_path} -f {model_path}")
        run_vowpal_wabbit(f"-t -i {model_path} -d {vw_test_path} -p {directory}/p")
        return measurement._replace(logloss=workload.compute_test_logloss(np.loadtxt(directory / "p")))

    trainers = {
        f"Vowpal Wabbit, {name}": partial(train_vowpal_wabbit, options, directory / f"vw{index}")
        for index, (name, options) in enumerate(VOWPAL_WABBIT_OPTIONS.items())
    }
    fastest_name = next(iter(trainers))
    peers = {"xLearn": partial(benchmarks.train_xlearn, workload, 16, False), **trainers}
    benchmarks.compare(f"text to a saved FM, whole process: {workload.name}", partial(train_gradcast, tsv_path), peers)
    description = f"Parquet to a saved FM, whole process: {workload.name}"
    benchmarks.compare(description, partial(train_gradcast, parquet_path), {fastest_name: trainers[fastest_name]})
    peers = {
        "xLearn": partial(xlearn_runner.measure_prediction, svm_path, directory / "xl", directory / "p"),
        fastest_name: partial(run_vowpal_wabbit, f"-t -i {directory}/vw0 -d {vw_path} -p {directory}/p"),
    }
    predict = partial(run_cli, "predict", directory / "model", tsv_path, "--out", directory / "p.csv", "--columns=p")
    benchmarks.compare(f"`predict` on text, whole process: {workload.name}", predict, peers)
