"""Compare one process with 2 and 3 ranks on loopback: logloss, memory per rank, and rows per second.

python -m benchmarks.ranks [--logs DIRECTORY]
"""

import argparse
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import gradcast
from benchmarks import real_logs
from gradcast.distributed.runtime import is_distributed
from gradcast.features.token_strings import TokenStrings
from gradcast.sparse import BY_ID

POLICIES = ["iu", "fgd-3", "lookahead"]
TIMED_MODELS = {"FM": {"model": "fm"}, "DeepFM 64×2": {}, "DeepFM 400×3": {"hidden": (400,) * 3}}
PERIOD_COUNT, ROWS_PER_PERIOD = 4, 100_000


def start_torchrun(rank_count, *arguments):
    """Start a job on loopback, in the repository root."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = [f"--nproc-per-node={rank_count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_torchrun(rank_count, *arguments, timeout=None):
    with start_torchrun(rank_count, *arguments) as job:
        output = job.communicate(timeout=timeout)[0]
    assert job.returncode == 0, output


def count_bytes_per_rank(learner) -> list[int]:
    """Return the size of each rank's per-id arrays. Under torchrun, `learner` must be the only live learner."""
    if not is_distributed():
        return [count_per_id_bytes([learner.policy, learner.encoder.vocabulary, learner.encoder.token_strings])]
    from gradcast.distributed.rpc import get_coordinator

    gc.collect()
    return get_coordinator().call_all_ranks(gather_byte_counts)


def gather_byte_counts():
    from gradcast.distributed.rpc import get_coordinator
    from gradcast.distributed.shard import get_local_shard

    return get_local_shard().all_gather_objects(count_per_id_bytes(list(get_coordinator().objects.values())))


def count_per_id_bytes(node, is_per_id=False):
    if isinstance(node, TokenStrings):  # the sharded subclass's state would include every rank's strings
        return count_per_id_bytes(TokenStrings.state_dict(node), is_per_id=True)
    if get_state := getattr(node, "state", None) or getattr(node, "state_dict", None):
        return count_per_id_bytes(get_state())
    if isinstance(node, dict):
        return sum(count_per_id_bytes(value, is_per_id or key == BY_ID) for key, value in node.items())
    if isinstance(node, list):
        return sum(count_per_id_bytes(value, is_per_id) for value in node)
    return node.nbytes if is_per_id else 0


def measure_job(log_name: str, path: Path) -> dict[str, float]:
    options = real_logs.LOG_OPTIONS[log_name] | {"lr": 0.1, "threads": 1}
    learner = gradcast.Learner(**options).update(path)
    bytes_per_id = max(count_bytes_per_rank(learner)) / learner.encoder.vocabulary.table_size
    results = {"bytes per id on the largest shard": bytes_per_id}
    del learner
    gc.collect()
    for model in ("fm", "deepfm"):
        for policy in gradcast.backtest(path, model=model, policies=POLICIES, **options).summary["policies"]:
            results[f"logloss of `{policy['name']}`, {model}"] = policy["logloss"]
    log = gradcast.simulate(shape="criteo", periods=PERIOD_COUNT, rows=ROWS_PER_PERIOD)
    options = {"time": "time", "label": "label", "policies": "iu", "lr": 0.03, "dim": 16, "threads": 1}
    for title, model_options in TIMED_MODELS.items():
        warmup_log = log[ROWS_PER_PERIOD - 100 : ROWS_PER_PERIOD + 100]
        gradcast.backtest(warmup_log, **model_options, **options)  # loads the kernels
        seconds = gradcast.backtest(log, batch_size=1024, **model_options, **options).table["train_seconds"][0]
        results[f"thousand Criteo-shaped rows per second, {title}"] = len(log) / seconds / 1000
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a directory with globo.parquet; without it, flights is used")
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)  # set when this script runs itself under torchrun
    arguments = parser.parse_args()
    gradcast.join_ranks()
    logs = real_logs.find_logs(arguments.logs)
    log_name = "globo" if "globo" in logs else "flights"
    columns = [measure_job(log_name, logs[log_name])]
    if arguments.out:
        arguments.out.write_text(json.dumps(columns[0]))
        return
    log_directory = logs[log_name].parent.resolve()
    for rank_count in (2, 3):
        with tempfile.NamedTemporaryFile("r") as output_file:
            run_torchrun(rank_count, "-m", "benchmarks.ranks", "--out", output_file.name, "--logs", log_directory)
            columns.append(json.load(output_file))
    print(f"| {log_name} | one process | 2 ranks | 3 ranks |\n|---|---|---|---|")
    for metric in columns[0]:
        digits = 6 if "logloss" in metric else 0
        print(f"| {metric} | " + " | ".join(f"{column[metric]:,.{digits}f}" for column in columns) + " |")


if __name__ == "__main__":
    main()
