"""Time gradcast and its peers alternately, and print their ratio."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

TABLE_HEADER = "| work | peer | gradcast | the peer | ratio (range) |\n|---|---|---|---|---|"

# A child's peak memory starts at its parent's, so a small intermediate process starts it and reports on it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print("\\n", time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Measurement(NamedTuple):
    seconds: float
    logloss: float | None = None
    peak_gigabytes: float | None = None  # only for work that runs in a process of its own
    output: str = ""


def print_row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def measure_seconds(function, repeats=1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def measure_process(*arguments, **environment) -> Measurement:
    """Run Python with `arguments`, and with the variables in `environment` added."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    environment = {"USER": "-"} | os.environ | environment  # xLearn crashes without USER
    with tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment)
        if process.returncode:
            stderr.seek(0)
            raise RuntimeError(process.stdout + stderr.read())
    seconds, kilobytes = process.stdout.split()[-2:]
    return Measurement(float(seconds), peak_gigabytes=int(kilobytes) / 1e6, output=process.stdout)


def format_measurements(measurements: list[Measurement]) -> str:
    seconds = np.median([measurement.seconds for measurement in measurements])
    last = measurements[-1]
    parts = [f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"]
    parts += [f"{last.peak_gigabytes:.1f} GB"] if last.peak_gigabytes else []
    return ", ".join(parts + ([f"logloss {last.logloss:.4f}"] if last.logloss else []))


def compare_timings(description: str, run_gradcast, peers: dict, round_count: int) -> None:
    """Print each peer's time over gradcast's in the same round: above 1, gradcast is faster."""
    rounds = [[run() for run in (run_gradcast, *peers.values())] for _ in range(round_count)]
    own_runs, *runs_by_peer = map(list, zip(*rounds, strict=True))
    for name, peer_runs in zip(peers, runs_by_peer, strict=True):
        ratios = [peer.seconds / own.seconds for own, peer in zip(own_runs, peer_runs, strict=True)]
        ratio_range = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print_row(description, name, format_measurements(own_runs), format_measurements(peer_runs), ratio_range)
