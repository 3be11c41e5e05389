"""Measure the gate's false positive rate on unmodified periods and its detection rate on corrupted ones.

    python -m benchmarks.gate [--logs DIRECTORY] [--policy NAME] [--seeds N]

Periods from the eighth on are also checked with each corruption, against the unmodified periods before them. Leakage
in an unmodified period ends the run with an error.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import gradcast
from benchmarks.real_logs import LOG_OPTIONS, find_logs
from gradcast.daily.gate import check_learned_period, check_period
from gradcast.daily.schedule import covers_period_end
from gradcast.engine.objective import compute_probabilities
from gradcast.evaluation.metrics import compute_metrics
from gradcast.features.leakage import LeakageMonitor, TargetLeakageError
from gradcast.logs import RawPeriod
from gradcast.store.journal import PeriodRecord, append_record

DRIFTS = ("none", "gradual", "weekly", "abrupt", "churn")
MIN_HISTORY_LENGTH = 7
LEAK = "leak in 95% of positives"
# Log → (an id column, a numeric column) to corrupt.
TARGET_COLUMNS = {
    "ebnerd": ("user_id", "history_read_time"),
    "retail": ("customer_id", "unit_price"),
    "bank": ("job", "age"),
    "kuairand": ("user_id", "duration_s"),
    "movietweetings": ("user_id", None),
    "flights": ("tailnum", None),
    "globo": ("user_id", None),
}


@dataclass
class Tally:
    period_count: int = 0
    false_positives: list[str] = field(default_factory=list)
    trial_counts: Counter[str] = field(default_factory=Counter)  # by corruption
    stop_counts: Counter[str] = field(default_factory=Counter)

    def add_trial(self, corruption: str, is_stopped: bool) -> None:
        self.trial_counts[corruption] += 1
        self.stop_counts[corruption] += is_stopped

    def format_rate(self, corruption: str) -> str:
        trial_count = self.trial_counts[corruption]
        return f"{self.stop_counts[corruption] / trial_count:.0%}" if trial_count else ""


def take_rows(raw: RawPeriod, indices: np.ndarray) -> RawPeriod:
    """Gather what the gate reads. These logs have no sample weights."""
    return raw.select_rows(indices)


def corrupt_period(
    raw: RawPeriod, previous: RawPeriod, id_column: str, numeric_column: str | None, rng: np.random.Generator
) -> Iterator[tuple[str, RawPeriod]]:
    """Yield the name and the result of each corruption."""
    labels, indices = raw.labels, rng.permutation(len(raw))
    yield "90% of rows lost", take_rows(raw, indices[: max(len(raw) // 10, 1)])
    yield "rows tripled", take_rows(raw, indices.repeat(3))
    yield "30% of rows duplicated", take_rows(raw, np.concatenate([indices, indices[: len(raw) * 3 // 10]]))
    tenfold = take_rows(raw, indices.repeat(10))
    yield "tenfold rows, all distinct", replace(tenfold, period_fraction=rng.random(len(tenfold), np.float32))
    yield "previous period redated", replace(previous, period_number=raw.period_number)
    yield "weights × 10", replace(raw, sample_weights=np.full_like(labels, 10))
    changes = {
        "ids prefixed": pl.format("id_{}", id_column).alias(id_column),
        "id constant": pl.lit(0).alias(id_column),
    }
    if numeric_column:
        changes["unit × 60"] = pl.col(numeric_column) * 60
    for name, change in changes.items():
        yield name, raw.with_columns(raw.columns.with_columns(change))
    yield "labels all 0", replace(raw, labels=0 * labels)
    yield "half of positives zeroed", replace(raw, labels=labels * (rng.random(len(raw)) < 0.5))
    yield "labels swapped", replace(raw, labels=1 - labels)
    yield "labels shuffled", replace(raw, labels=labels[indices])


def is_stopped(learner: gradcast.Learner, raw: RawPeriod) -> bool:
    rows = replace(learner.encoder.lookup_rows(raw.columns, len(raw)), labels=raw.labels)
    probabilities = compute_probabilities(learner.policy.compute_logits(rows))
    metrics = compute_metrics(rows.labels, probabilities, rows.sample_weights)
    journal = learner.journal.copy()
    append_record(journal, PeriodRecord.from_period(raw).with_metrics(metrics), raw)
    return check_period(journal[-1], journal[:-1], learner.calendar, learner.encoder.columns, lambda: rows) is not None


def is_leak_refused(raw: RawPeriod, rng: np.random.Generator) -> bool:
    """Test the period alone, without pooling, with a dwell time that is 0 in negative rows and 5% of the others."""
    dwell = raw.labels * (rng.random(len(raw)) < 0.95) * rng.exponential(30, len(raw))
    try:
        LeakageMonitor().with_period(raw.with_columns(pl.DataFrame({"dwell": dwell})), keep=())
    except TargetLeakageError:
        return True
    return False


def run_trial(data: Any, name: str, target_columns: tuple[str, str | None], tally: Tally, **options: Any) -> None:
    """Add one log to `tally`. An unmodified period that is stopped is then accepted."""
    learner = gradcast.Learner(**options)
    rng = np.random.default_rng(0)
    previous = RawPeriod.empty(0)
    with learner.open_log(data) as log:
        stride = 1 + len(log) // 100  # at most 100 periods of a log are corrupted
        for index, raw in enumerate(log.iter_periods()):
            if raw.period_number == log.last_period_number and not covers_period_end(raw, log):
                break  # `update` stores an unfinished period without checking it
            if index >= MIN_HISTORY_LENGTH and index % stride == 0 and len(raw) and len(previous):
                for corruption, corrupted in corrupt_period(raw, previous, *target_columns, rng):
                    tally.add_trial(corruption, is_stopped(learner, corrupted))
                tally.add_trial(LEAK, is_leak_refused(raw, rng))
            tally.period_count += 1
            if failure := check_learned_period(learner, learner.learn_period(raw), is_gate_enabled=True):
                learner.journal[-1] = replace(learner.journal[-1], override="accepted")
                period_name = learner.calendar.format_period(raw.period_number)
                tally.false_positives.append(f"{name}, {period_name}, {failure.check}: {failure.message}")
            previous = raw


def print_table(tallies: dict[str, Tally]) -> None:
    corruptions = dict.fromkeys(corruption for tally in tallies.values() for corruption in tally.trial_counts)
    stops = [f"{len(tally.false_positives)} of {tally.period_count}" for tally in tallies.values()]
    rows = [["", *tallies], ["---"] * (len(tallies) + 1), ["unmodified periods stopped", *stops]]
    rows += [[name, *(tally.format_rate(name) for tally in tallies.values())] for name in corruptions]
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    print("", *(line for tally in tallies.values() for line in tally.false_positives), "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a directory with the other public logs")
    parser.add_argument("--policy", default="iu")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    options = {"policy": arguments.policy, "model": "fm", "lr": 0.05, "threads": 1}
    tallies = {}
    for name, path in find_logs(arguments.logs).items():
        tallies[name] = Tally()
        run_trial(path, name, TARGET_COLUMNS[name], tallies[name], **options, **LOG_OPTIONS[name])
    print_table(tallies)
    tallies = {}
    for row_count, label_rate in ((5000, 0.25), (5000, 0.02), (100, 0.25), (10, 0.25)):
        tally = tallies[f"{row_count:,} rows a day, {label_rate:.0%} positive"] = Tally()
        for drift in DRIFTS:
            for seed in range(arguments.seeds):
                log = gradcast.simulate(drift=drift, periods=28, rows=row_count, label_rate=label_rate, seed=seed)
                run_trial(log, f"{drift}, seed {seed}", ("item", None), tally, time="time", label="label", **options)
    print_table(tallies)


if __name__ == "__main__":
    main()
