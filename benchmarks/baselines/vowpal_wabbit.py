"""Vowpal Wabbit."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import vowpalwabbit

from benchmarks.real_logs import compute_logloss

BASE_OPTIONS = "--quiet --loss_function logistic --link logistic -b 24"
_OPTIMIZERS = [f"--adaptive -l {learning_rate}" for learning_rate in (0.02, 0.05, 0.1, 0.2, 0.5)]
_OPTIMIZERS += [f"--ftrl --ftrl_alpha {learning_rate} --ftrl_beta 1" for learning_rate in (0.01, 0.03, 0.1, 0.3)]
SETTINGS = [optimizer + pairs for optimizer in _OPTIMIZERS for pairs in ("", " -q ::")]
QUANTILE_COUNT = 16


def format_lines(columns: pl.DataFrame, labels=None, namespaces=True) -> pl.Series:
    """Return the rows in Vowpal Wabbit's text format, with a namespace for each column or one for all."""
    cells = []
    for index, name in enumerate(columns.columns):
        text = pl.col(name).cast(pl.String).fill_null("none").str.replace_all("[ :]", "_").str.replace_all(r"\|", " ")
        letter = chr(ord("A") + index)
        cells.append((f" |{letter} " if namespaces else f"{' |' * (index == 0)} {letter}") + text)
    label = pl.lit("") if labels is None else pl.Series(2 * labels.astype(int) - 1).cast(pl.String)
    return columns.select(pl.concat_str(label, *cells)).to_series()


def build_bin_expressions(warmup_rows: pl.DataFrame) -> list[pl.Expr]:
    """Return expressions that replace floats by their quantile bin, and add that bin to integers, which may be ids."""
    expressions = []
    for column in warmup_rows.select(pl.selectors.numeric()):
        if column.n_unique() > QUANTILE_COUNT:
            edges = np.unique(np.nanquantile(column.to_numpy(), np.arange(1, QUANTILE_COUNT) / QUANTILE_COUNT))
            value = pl.col(column.name)
            bin_name = pl.format("bin{}", pl.sum_horizontal(value > edge for edge in edges))
            text = bin_name if column.dtype.is_float() else pl.format("{}|{}", bin_name, value)
            expressions.append(pl.when(value.is_not_null()).then(text).alias(column.name))
    return expressions


def write_lines(lines: pl.Series, file) -> None:
    lines.to_frame().write_csv(file, include_header=False, quote_style="never")


def run_backtests(periods, warmup):
    """Yield each setting with its mean next-period logloss.

    A scored period is written twice: without labels, then shuffled with them.
    """
    rng = np.random.default_rng(0)
    bin_expressions = build_bin_expressions(pl.concat(columns for columns, labels in periods[:warmup] if len(labels)))
    scored_periods, line_count = [], 0
    with TemporaryDirectory() as temporary_directory:
        data_path, output_path = Path(temporary_directory, "data"), Path(temporary_directory, "p")
        with data_path.open("wb") as file:
            for index, (columns, labels) in enumerate(periods):
                if not len(labels):
                    continue
                binned = columns.with_columns(bin_expressions)
                if index >= warmup:
                    write_lines(format_lines(binned), file)
                    scored_periods.append((line_count, labels))
                    line_count += len(labels)
                write_lines(format_lines(binned, labels).gather(rng.permutation(len(labels))), file)
                line_count += len(labels)
        for setting in SETTINGS:
            vowpalwabbit.Workspace(f"{BASE_OPTIONS} {setting} -d {data_path} -p {output_path}").finish()
            p = pl.read_csv(output_path, has_header=False, schema={"p": pl.Float64})["p"].to_numpy()
            losses = [compute_logloss(labels, p[start : start + len(labels)]) for start, labels in scored_periods]
            yield setting, float(np.mean(losses))
