"""Score rows in batches, and write them to a file with their probabilities."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from gradcast.config import normalize_column_name
from gradcast.errors import InputError
from gradcast.features.value_checks import reset_warnings
from gradcast.learner import Learner
from gradcast.logs import Data
from gradcast.logs.chunk import format_value
from gradcast.logs.discovery import find_sources
from gradcast.logs.sources import Source
from gradcast.logs.writer import write_tables

logger = logging.getLogger("gradcast")


def write_predictions(
    learner: Learner, data: Data, out: str | Path, columns: Sequence[str] | None = None, verbatim: bool = False
) -> int:
    """Write the input rows, in order, with the predicted probability as a last column `p`.

    Rows are processed in batches, and the file is written atomically.

    Args:
        learner: A trained learner.
        data: Files, directories, globs, tables or a list of dicts.
        out: Output path, ending in .parquet, .csv or .tsv.
        columns: Input columns to copy to the output; all by default.
        verbatim: In a CSV, do not escape text that a spreadsheet would evaluate as a formula.

    Returns:
        The number of rows written.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", policy="iu", lr=0.1).update(log)
        >>> gradcast.write_predictions(learner, log.tail(50), "scored.csv", columns=["user", "item"])
        50
    """
    out = Path(out)
    sources = find_sources(data, learner.settings)
    require_distinct_output(out, sources)
    if columns is not None:  # `p` names the output's own column
        columns = [
            name for name in ([columns] if isinstance(columns, str) else columns) if normalize_column_name(name) != "p"
        ]
    reset_warnings(learner.encoder.row_lookup)
    row_count = 0
    renamed_columns = set[str]()

    def generate_tables() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        table = None
        for table, probabilities in learner.predict_batches(sources):
            row_count += len(probabilities)
            selected = table if columns is None else select_columns(table, columns)
            yield pl.DataFrame([*_rename_p_column(selected, renamed_columns), pl.Series("p", probabilities)])
        if table is None:  # the files are empty, without even a header
            yield pl.DataFrame(schema={"p": pl.Float64})

    write_tables(generate_tables(), out, verbatim)
    for name in renamed_columns:
        logger.info('The input already has a column "p", which is written as "%s".', name)
    return row_count


def require_distinct_output(out: Path, sources: list[Source]) -> None:
    for source in sources:
        if source.table is None and out.exists() and Path(source.name).exists() and out.samefile(source.name):
            raise InputError(f"{out}: this is one of the inputs, and would be overwritten; write to another file")


def select_columns(table: pl.DataFrame, requested: Sequence[str]) -> pl.DataFrame:
    columns_by_name = {normalize_column_name(column.name): column for column in table}
    requested = [requested] if isinstance(requested, str) else requested
    names = list(dict.fromkeys(map(normalize_column_name, requested)))
    if missing_names := [name for name in names if name not in columns_by_name]:
        raise InputError(f"--columns names {format_value(missing_names[0])}, which the rows do not have")
    return pl.DataFrame([columns_by_name[name] for name in names])


def _rename_p_column(table: pl.DataFrame, renamed_columns: set[str]) -> pl.DataFrame:
    """Give an input column `p`, such as an older model's, an unused name, and add that to `renamed_columns`."""
    original_names = {normalize_column_name(name): name for name in table.columns}
    new_name = "p"
    while new_name in original_names:
        new_name += "_input"
    if new_name == "p":
        return table
    renamed_columns.add(new_name)
    return table.rename({original_names["p"]: new_name})
