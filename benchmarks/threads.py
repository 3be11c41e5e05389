"""How `update` scales with threads, as a whole process and by phase: `python -m benchmarks.threads`.

Each run is pinned to as many cores as it has threads. The phase "train" is the training kernel alone.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import wraps
from pathlib import Path

UPDATE_OPTIONS = "--time time --label label --policy iu --model fm --dim 16 --batch-size 1024 --lr 0.03"
FUNCTION_BY_PHASE = {  # none of them calls another
    "read": "logs.log.Log.__init__",
    "fingerprint": "daily.ingest.PeriodIngestor.ingest_log",
    "encode": "features.encoder.FeatureEncoder.add_period",
    "score": "training.progressive_validation.ProgressiveValidator._compute_logits",
    "train": "policies.base.Policy.train",
    "save": "store.directory.Transaction.add_version",
}


def run_timed_update(thread_count: int, arguments: list[str]) -> None:
    """Run the command line in this process, and print each phase's seconds as JSON."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:thread_count])
    seconds: Counter[str] = Counter()

    def time_phase(phase, function):
        @wraps(function)
        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[phase] += time.perf_counter() - start
            return result

        return timed

    def instrument_and_update(*args, **kwargs):
        """Import only once the command line has configured Polars."""
        for phase, path in FUNCTION_BY_PHASE.items():
            module_name, class_name, name = path.rsplit(".", 2)
            owner = getattr(importlib.import_module(f"gradcast.{module_name}"), class_name)
            setattr(owner, name, time_phase(phase, getattr(owner, name)))
        return time_phase("update", importlib.import_module("gradcast.daily.update").update)(*args, **kwargs)

    import gradcast
    from gradcast.cli import main as run_cli

    gradcast.update = instrument_and_update
    sys.argv = ["gradcast", "update", *arguments, *UPDATE_OPTIONS.split(), "--threads", str(thread_count)]
    with suppress(SystemExit):
        run_cli()
    print("\nPHASES", json.dumps(seconds))


def measure_update(path: Path, thread_count: int) -> tuple[float, float, dict[str, float]]:
    """Return the seconds and the peak gigabytes of the process, and the seconds of each phase."""
    from benchmarks.timing import measure_process

    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        code = f"import benchmarks.threads as t; t.run_timed_update({thread_count}, {[directory, str(path)]!r})"
        measurement = measure_process("-c", code)
    timed = json.loads(measurement.output.partition("PHASES")[2].splitlines()[0])
    phases = {phase: timed[phase] for phase in FUNCTION_BY_PHASE}
    phases |= {"other": timed["update"] - sum(phases.values()), "start and exit": measurement.seconds - timed["update"]}
    return measurement.seconds, measurement.peak_gigabytes, phases


def main() -> None:
    import gradcast
    from benchmarks.timing import print_row

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    options = parser.parse_args()
    thread_counts = [count for count in options.threads if count <= len(os.sched_getaffinity(0))]
    headers = ["format", "threads", "seconds", "speed-up", "peak GB", *FUNCTION_BY_PHASE, "other", "start and exit"]
    print_row(*headers, "speed-up of train")
    print_row(*["---"] * (len(headers) + 1))
    with tempfile.TemporaryDirectory() as directory:
        log = gradcast.simulate(shape="criteo", periods=4, rows=options.rows // 4, drift="gradual")
        log.write_csv(Path(directory, "log.tsv"), separator="\t")
        log.write_parquet(Path(directory, "log.parquet"))
        log.gather_every(max(options.rows // 160_000, 1)).write_csv(Path(directory, "small.tsv"), separator="\t")
        del log
        measure_update(Path(directory, "small.tsv"), thread_counts[-1])  # compiles the kernels
        for suffix in ("tsv", "parquet"):
            first = None
            for thread_count in thread_counts:
                seconds, gigabytes, phases = measure_update(Path(directory, f"log.{suffix}"), thread_count)
                first = first or (seconds, phases["train"])
                figures = [seconds, first[0] / seconds, gigabytes, *phases.values(), first[1] / phases["train"]]
                print_row(suffix, thread_count, *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    main()
