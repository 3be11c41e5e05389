"""Send SIGKILL to `update` at random times. The directory must still serve, and the next update must recover.

python -m tests.store.crash_injection [TRIAL_COUNT]
"""

import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import gradcast
from tests.daily.simulated_days import OPTIONS, flip_labels, get_days, predict_last_day, process_context

UNTUNED_OPTIONS = OPTIONS | {"lr": None, "retain": 2}
SCENARIOS = {  # name → (days learned beforehand, function that returns the update's data)
    "new directory": (0, lambda: get_days(6)),
    "next days": (6, lambda: get_days(6, 9)),
    "replay": (6, lambda: [flip_labels(get_days(5, 6)), get_days(6, 7)]),
}


def _run_update(scenario, model_directory, scratch_directory, connection):
    """Update two copies, to load the kernels and measure the duration; send that; then update the directory."""
    data = SCENARIOS[scenario][1]()
    for attempt in range(2):
        copy = shutil.copytree(model_directory, scratch_directory / str(attempt))
        start = time.perf_counter()
        gradcast.update(copy, data, **UNTUNED_OPTIONS)
    connection.send(time.perf_counter() - start)
    gradcast.update(model_directory, data, **UNTUNED_OPTIONS)
    connection.recv()  # blocks until the process is killed


def _get_predictions(model_directory):
    try:
        return predict_last_day(model_directory).tobytes()
    except gradcast.InputError as error:
        assert "no model yet" in str(error) or "is not a model directory" in str(error), error
        return None


def _list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def run_crash_trials(root, trial_count, seed):
    """Return how many updates were killed in each phase."""
    rng = np.random.default_rng(seed)
    phase_counts = Counter()
    for scenario, (day_count, get_data) in SCENARIOS.items():
        (before := root / scenario / "before").mkdir(parents=True)
        for day in range(day_count):
            gradcast.update(before, get_days(day, day + 1), **UNTUNED_OPTIONS)
        gradcast.update(shutil.copytree(before, root / scenario / "after"), get_data(), **UNTUNED_OPTIONS)
    for trial in range(trial_count):
        scenario = list(SCENARIOS)[trial % len(SCENARIOS)]
        before, after = root / scenario / "before", root / scenario / "after"
        model_directory = shutil.copytree(before, root / "trial" / "model")
        parent_end, child_end = process_context.Pipe()
        arguments = scenario, model_directory, root / "trial", child_end
        process = process_context.Process(target=_run_update, args=arguments)
        process.start()
        child_end.close()
        time.sleep(parent_end.recv() * rng.random() ** 0.5 * 1.1)  # biased towards the end, where the writes are
        process.kill()
        process.join()
        predictions = _get_predictions(model_directory)
        assert predictions in (_get_predictions(before), _get_predictions(after))
        if predictions == _get_predictions(after):
            phase_counts["after commit"] += 1
        else:
            phase_counts["before writing" if _list_files(model_directory) == _list_files(before) else "writing"] += 1
        gradcast.update(model_directory, SCENARIOS[scenario][1](), **UNTUNED_OPTIONS)
        assert _get_predictions(model_directory) == _get_predictions(after)
        assert _list_files(model_directory) == _list_files(after)
        shutil.rmtree(root / "trial")
    return phase_counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        phase_counts = run_crash_trials(Path(root), int(sys.argv[1]) if sys.argv[1:] else 200, seed=1)
    print("All trials recovered:", dict(phase_counts))
