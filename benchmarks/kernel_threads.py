"""How the training kernel scales with threads: `python -m benchmarks.kernel_threads [THREAD_COUNT ...]`.

It fails if the trained parameters depend on the thread count.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import gradcast
from benchmarks.timing import measure_seconds, print_row
from benchmarks.workload import Workload
from gradcast.native.threads import get_core_count
from gradcast.policies import create_local_policy

MODELS = {  # name: (options, the number of periods that are timed)
    "FM, dim 8, batch 256": ({"model": "fm"}, 5),
    "FM, dim 16, batch 1024": ({"model": "fm", "dim": 16, "batch_size": 1024}, 5),
    "DeepFM 64×2, dim 8, batch 256": ({}, 5),
    "DeepFM 64×2, dim 16, batch 1024": ({"dim": 16, "batch_size": 1024}, 3),
    "DeepFM 400×3, dim 16, batch 1024": ({"dim": 16, "batch_size": 1024, "hidden": (400,) * 3}, 1),
}


def train_model(periods, options):
    """Return the rows per second of the fastest period, and the trained parameters."""
    policy = create_local_policy(gradcast.Settings.resolve(policy="iu", lr=0.03, **options), 7)
    speeds = []
    for period in periods:
        policy.model.admit_ids(period.fields, period.table_size, period.new_ids, period.keys)
        batches = policy.batches(period.index, [period.rows])
        speeds.append(batches.row_count / measure_seconds(partial(policy.model.train, batches)))
    return max(speeds), policy.model.get_parameters()


if __name__ == "__main__":
    thread_counts = list(map(int, sys.argv[1:])) or [count for count in (1, 2, 4, 8, 16) if count <= get_core_count()]
    periods = [step.period for step in Workload(Path(), 500_000).steps]
    print_row("million rows a second, by threads", *thread_counts)
    print_row(*["---"] * (1 + len(thread_counts)))
    for name, (options, period_count) in MODELS.items():
        runs = [train_model(periods[:period_count], options | {"threads": count}) for count in thread_counts]
        print_row(name, *(f"{speed / 1e6:.3g} ({speed / runs[0][0]:.1f}×)" for speed, _ in runs))
        for _, parameters in runs[1:]:
            np.testing.assert_equal(parameters, runs[0][1])
