"""Time `Learner.rank` and the scoring of dicts, beside `predict` and Vowpal Wabbit.

python -m benchmarks.ranking
"""

from functools import partial

import polars as pl
import vowpalwabbit

import gradcast
from benchmarks.baselines.vowpal_wabbit import BASE_OPTIONS, format_lines
from benchmarks.timing import TABLE_HEADER, Measurement, compare_timings, measure_seconds
from benchmarks.workload import COLUMNS

CONTEXT_COLUMN_COUNT = 30  # of 39
CANDIDATE_COUNT = 500
ROUND_COUNT = 5
MODELS = (("fm", "iu"), ("deepfm", "lookahead"), ("deepfm", "boosted"))
VOWPAL_WABBIT = "Vowpal Wabbit's Python API"


def create_timer(function, *arguments):
    """Return a function that measures about 30 ms of calls."""
    call = partial(function, *arguments)
    call()
    repeats = 1 + int(0.03 / measure_seconds(call, 3))
    return lambda: Measurement(measure_seconds(call, repeats))


def compare_calls(name, learner, workspace, context, candidates) -> None:
    """No side is charged for building its input: the expanded rows, or Vowpal Wabbit's lines of text."""

    def predict_lines(lines):
        return list(map(workspace.predict, lines))

    rows = [context | candidate for candidate in candidates]
    table = pl.DataFrame(rows)
    lines = format_lines(table, namespaces=False).to_list()
    peers = {
        "`predict` on the expanded table": create_timer(learner.predict, table),
        "`predict` on the expanded dicts": create_timer(learner.predict, rows),
        VOWPAL_WABBIT: create_timer(predict_lines, lines),
    }
    rank = create_timer(learner.rank, context, candidates)
    compare_timings(f"`rank`, {len(candidates)} candidates, {name}", rank, peers, ROUND_COUNT)
    for count in (1, 100):
        description = f"`predict`, {count} dict{'s' * (count > 1)} of 39 fields, {name}"
        peers = {VOWPAL_WABBIT: create_timer(predict_lines, lines[:count])}
        compare_timings(description, create_timer(learner.predict, rows[:count]), peers, ROUND_COUNT)


def create_ranking_task():
    """Return the log to learn, a context and its candidates."""
    log = gradcast.simulate(shape="criteo", periods=4, rows=10_000)
    history, features = log[:-CANDIDATE_COUNT], log.drop(*COLUMNS)[-CANDIDATE_COUNT:]
    context = features[:, :CONTEXT_COLUMN_COUNT].row(0, named=True)
    return history, context, features[:, CONTEXT_COLUMN_COUNT:].to_dicts()


def main() -> None:
    history, context, candidates = create_ranking_task()
    workspace = vowpalwabbit.Workspace(BASE_OPTIONS)
    for line in format_lines(history.drop(*COLUMNS), history["label"].to_numpy(), namespaces=False):
        workspace.learn(line)
    learners = {
        f"`{model}` with `{policy}`": gradcast.Learner(**COLUMNS, model=model, policy=policy, lr=0.03).update(history)
        for model, policy in MODELS
    }
    print(TABLE_HEADER)
    for name, learner in learners.items():
        compare_calls(name, learner, workspace, context, candidates)


if __name__ == "__main__":
    main()
