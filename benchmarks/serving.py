"""Time `gradcast serve` beside the previous release, and measure what `--workers` gains and shares.

python -m benchmarks.serving [release] [rank] [workers]

The client shares the machine with the server.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import polars as pl

import gradcast
from benchmarks import daily
from benchmarks.load_generator import measure_throughput
from benchmarks.ranking import MODELS, create_ranking_task
from benchmarks.release import RELEASE_NAME, get_release_environment
from benchmarks.server_process import run_server
from benchmarks.timing import measure_process, print_row
from benchmarks.workload import COLUMNS
from gradcast.native.threads import get_core_count

SECONDS = 2
ROUND_COUNT = 3
SHARED_ID_COUNT = 2_000_000


def encode_bodies(payloads) -> list[bytes]:
    return [json.dumps(payload).encode() for payload in payloads]


def compare_with_release(directory: Path) -> None:
    """Each release trains its default model, DeepFM with `lookahead`. The round with the median ratio is printed."""
    log = gradcast.simulate(shape="criteo", periods=3, rows=30_000)
    log.write_parquet(log_path := directory / "log.parquet")
    rows = log.drop(*COLUMNS).tail(1000).to_dicts()
    options = "--time", "time", "--label", "label", "--lr", "0.03"
    for name, environment in (("current", {}), ("release", get_release_environment())):
        measure_process("-m", "gradcast", "update", directory / name, log_path, *options, **environment)
    with (
        run_server(directory / "current", "--poll", "0.5") as own_server,
        run_server(directory / "release", "--poll", "0.5", **get_release_environment()) as peer_server,
    ):
        ports = own_server.port, peer_server.port
        print(f"| `serve`, 39 fields | gradcast | {RELEASE_NAME} | ratio |\n|---|---|---|---|")
        for row_count, connection_count in ((1, 1), (1, 16), (100, 1)):
            bodies = encode_bodies({"rows": rows[i : i + row_count]} for i in range(0, len(rows), row_count))
            rounds = [
                [measure_throughput(port, "/predict", bodies, connection_count, seconds) for port in ports]
                for seconds in (0.1, *[SECONDS] * ROUND_COUNT)
            ][1:]
            ratios = [own.requests_per_second / peer.requests_per_second for own, peer in rounds]
            ratio = sorted(ratios)[ROUND_COUNT // 2]
            description = f"{row_count} row{'s' * (row_count > 1)} a request, {connection_count} at a time"
            print_row(
                description, *rounds[ratios.index(ratio)], f"{ratio:.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
            )


def measure_rank(directory: Path) -> None:
    history, context, candidates = create_ranking_task()
    forms = {"rows": candidates, "columns": pl.DataFrame(candidates).to_dict(as_series=False)}
    print(f"| `/rank`, {len(candidates)} candidates | takes |\n|---|---|")
    for model, policy in MODELS:
        gradcast.Learner(**COLUMNS, model=model, policy=policy, lr=0.03).update(history).save(directory / policy)
        with run_server(directory / policy, "--poll", "0.5") as server:
            for form, form_candidates in forms.items():
                bodies = encode_bodies([{"context": context, "candidates": form_candidates}])
                measure_throughput(server.port, "/rank", bodies, 1, 0.1)
                for connection_count in (1, 4):
                    description = f"`{model}` with `{policy}`, as {form}, {connection_count} at a time"
                    print_row(description, measure_throughput(server.port, "/rank", bodies, connection_count, SECONDS))


def measure_proportional_gigabytes(process_id: int) -> float:
    """Return the summed PSS of a process and its children, in which a page that n of them share counts once."""
    children = Path(f"/proc/{process_id}/task/{process_id}/children").read_text().split()
    summaries = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (process_id, *children))
    return sum(int(re.search(r"^Pss: +(\d+) kB", summary, re.MULTILINE)[1]) for summary in summaries) * 1024 / 1e9


def measure_workers(directory: Path) -> None:
    """The requests visit every page of the tables. A model with 100 ids shows the memory of the processes alone."""
    for name, id_count in (("small", 100), ("large", SHARED_ID_COUNT)):
        learner = gradcast.Learner(**COLUMNS, id="user", lr=0.05, policy="iu", max_ids=2 * SHARED_ID_COUNT)
        learner.update(daily.create_period(0, id_count)).save(directory / name)
    users = range(0, SHARED_ID_COUNT, 20)
    bodies = encode_bodies(
        {"rows": [{"user": u, "site": 1} for u in users[i : i + 500]]} for i in range(0, len(users), 500)
    )
    print(f"| `--workers` | 500 rows a request | PSS, {SHARED_ID_COUNT:,} ids | the tables' part |\n|---|---|---|---|")
    for worker_count in sorted({1, 2, 4, get_core_count()}):
        gigabytes = {}
        for name, seconds in (("small", 0.2), ("large", 2 * SECONDS)):
            with run_server(directory / name, "--poll", "0.5", "--workers", str(worker_count)) as server:
                throughput = measure_throughput(server.port, "/predict", bodies, 8 * worker_count, seconds)
                gigabytes[name] = measure_proportional_gigabytes(server.process_id)
        sizes = gigabytes["large"], gigabytes["large"] - gigabytes["small"]
        print_row(worker_count, throughput, *(f"{size:.2f} GB" for size in sizes))


if __name__ == "__main__":
    parts = {"release": compare_with_release, "rank": measure_rank, "workers": measure_workers}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            parts[part](Path(temporary_directory))
        print()
