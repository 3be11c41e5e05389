"""Explain rows in batches, and write their contributions to a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from gradcast.batch_prediction import require_distinct_output, select_columns
from gradcast.explanation import DEFAULT_PERMUTATIONS, Explainer
from gradcast.explanation.explainer import find_unused_name
from gradcast.learner import Learner
from gradcast.logs import Data
from gradcast.logs.discovery import find_sources
from gradcast.logs.writer import write_tables


def write_explanations(
    learner: Learner,
    data: Data,
    out: str | Path,
    columns: Sequence[str] = (),
    permutations: int = DEFAULT_PERMUTATIONS,
    verbatim: bool = False,
) -> int:
    """Write the result of `learner.explain`, in input order. Rows are processed in batches, and written atomically.

    Args:
        learner: A trained learner.
        data: Files, directories, globs, tables or a list of dicts.
        out: Output path, ending in .parquet, .csv or .tsv.
        columns: Input columns to copy in front, such as a row id. One whose name is taken gets the suffix `_input`.
        permutations: How many column orders to sample for a tower or trees.
        verbatim: In a CSV, do not escape text that a spreadsheet would evaluate as a formula.

    Returns:
        The number of rows written.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", policy="iu", lr=0.1).update(log)
        >>> write_explanations(learner, log.tail(50), "explained.csv", columns=["time"])
        50
    """
    sources = find_sources(data, learner.settings)
    require_distinct_output(Path(out), sources)
    explainer = Explainer(learner.encoder, learner.policy, permutations)
    row_count = 0

    def generate_tables() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        table = None
        for table, features in learner.read_batches(sources):
            copied_columns = select_columns(table, columns).get_columns()
            contributions = explainer.explain_batch(features, len(table), learner.compute_horizons(table))
            names = contributions.columns
            for index, column in enumerate(copied_columns):
                names.append(find_unused_name(column.name, "_input", names))
                copied_columns[index] = column.alias(names[-1])
            row_count += len(table)
            yield pl.DataFrame([*copied_columns, *contributions])
        if table is None:  # the files are empty, without even a header
            yield explainer.create_empty_table()

    write_tables(generate_tables(), Path(out), verbatim)
    return row_count
