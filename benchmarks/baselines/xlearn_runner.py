"""xLearn, in a process of its own."""

import re
from pathlib import Path

import numpy as np

from benchmarks.timing import Measurement, measure_process

_SETUP = "import sys, xlearn; fm = xlearn.create_fm(); "


def _delete_cache(data_path):
    """xLearn keeps a binary copy of each file that it has read, but a daily job's file is always new."""
    Path(f"{data_path}.bin").unlink(missing_ok=True)


def measure_training(data_path, model_path, dim, thread_count) -> tuple[Measurement, float]:
    """Return the whole process's measurement, and the seconds that xLearn reports for its one epoch."""
    _delete_cache(data_path)
    settings = {"task": "binary", "k": dim, "epoch": 1, "lr": 0.2, "lambda": 0.0, "nthread": thread_count}
    script = _SETUP + f"fm.setTrain(sys.argv[1]); fm.fit({settings}, sys.argv[2])"
    measurement = measure_process("-c", script, data_path, model_path)
    output = re.sub(r"\x1b\[[0-9;]*m", "", measurement.output)
    return measurement, float(re.search(r"100%\s*\]\s+1\s+\S+\s+(\S+)", output)[1])


def measure_prediction(data_path, model_path, output_path) -> Measurement:
    _delete_cache(data_path)
    script = _SETUP + "fm.setSigmoid(); fm.setTest(sys.argv[1]); fm.predict(*sys.argv[2:])"
    return measure_process("-c", script, data_path, model_path, output_path)


def compute_test_logloss(workload, model_path) -> float:
    measure_prediction(workload.write_libsvm()[1], model_path, f"{model_path}.p")
    return workload.compute_test_logloss(np.loadtxt(f"{model_path}.p"))
