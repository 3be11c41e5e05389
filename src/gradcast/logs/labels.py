"""Parses and validates the label, sample weight and baseline columns."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from gradcast.config import LogSettings
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.label_times import LabelTimeParser, apply_label_window, count_early_labels
from gradcast.logs.limits import MAX_IMPRESSIONS, MAX_SAMPLE_WEIGHT
from gradcast.logs.period import NO_LABEL_TIME
from gradcast.logs.readers.frames import remove_name
from gradcast.logs.readers.sparse_text import VW_IMPORTANCE
from gradcast.logs.string_views import MISSING_STRINGS
from gradcast.native.types import Int64Array

_LABEL_BY_WORD = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)


@dataclass(frozen=True)
class ChunkLabels:
    """The labels of one chunk. Every array has shape (row_count,)."""

    labels: pl.Series  # Float32 0 or 1; all 1 for aggregated rows, until they are expanded
    label_timestamps: Int64Array | None = None  # with --label-time
    early_count: int = 0  # label times that preceded their row's time
    positive_counts: pl.Series | None = None  # with --impressions
    impression_counts: pl.Series | None = None


class LabelParser:
    """Parses the labels of one source: 0 or 1, the times of late positives, or the counts of aggregated rows."""

    def __init__(self) -> None:
        self._label_time_parser: LabelTimeParser | None = None
        self._negative: float | None = None  # 0 or -1; if a source has both, one of them means "unknown"

    def parse(self, chunk: SourceChunk, settings: LogSettings, times: Int64Array | None) -> ChunkLabels:
        """`times` are the rows' timestamps or period numbers, and `settings` have their format."""
        if settings.label_time:
            return self._parse_late_labels(chunk, settings, times)
        assert settings.label
        if settings.impressions:
            return _parse_counts(chunk, settings.label, settings.impressions)
        return ChunkLabels(self._parse_binary(chunk, settings.label).cast(pl.Float32))

    def _parse_late_labels(self, chunk: SourceChunk, settings: LogSettings, times: Int64Array | None) -> ChunkLabels:
        """A row is positive if its label time is within the window. A label that is not empty must agree."""
        if times is None:
            raise InputError(f"{chunk.source_name}: --label-time requires a time for each row; pass --time")
        _check_window_unit(settings)
        raw_label_times = np.full(len(times), NO_LABEL_TIME)
        if not settings.row_id or settings.label_time in chunk.table.columns:  # otherwise a feed has the label times
            self._label_time_parser = self._label_time_parser or LabelTimeParser(settings)
            raw_label_times = self._label_time_parser.parse(chunk)
        label_times = apply_label_window(times, raw_label_times, settings)
        is_positive = pl.Series(label_times != NO_LABEL_TIME)
        if settings.label and settings.label in chunk.table:
            values = chunk.table.get_column(settings.label)
            declared = self._parse_binary(chunk, settings.label, allow_empty=True)
            advice = f'a positive needs the time at which it became known, in "{settings.label_time}"'
            chunk.raise_on_invalid_row(declared & pl.Series(raw_label_times == NO_LABEL_TIME), values, "label", advice)
            advice = f'"{settings.label_time}" has a time within --label-window, but must be empty for a negative'
            chunk.raise_on_invalid_row(~declared & is_positive, values, "label", advice)
        early_count = count_early_labels(times, raw_label_times, settings)
        return ChunkLabels(is_positive.cast(pl.Float32), label_times, early_count)

    def _parse_binary(self, chunk: SourceChunk, column_name: str, allow_empty: bool = False) -> pl.Series:
        """Return whether each label is positive, or null if it is empty."""
        values = chunk.get_scalar_column(column_name, "label")
        labels = _cast_to_float(values)
        if labels.has_nulls():
            words = remove_name(values).cast(pl.String).str.strip_chars().str.to_lowercase()
            labels = labels.fill_null(words.replace_strict(_LABEL_BY_WORD, default=None, return_dtype=pl.Float64))
        is_positive = labels == 1
        is_valid = (is_positive | (labels == 0) | (labels == -1)).fill_null(False)
        if allow_empty and not is_valid.all():
            is_positive = is_positive.set(~is_valid, None)
            text = remove_name(values).cast(pl.String).str.strip_chars().str.to_lowercase()
            is_valid |= text.is_in([*MISSING_STRINGS, "na", "none"]).fill_null(True)
        advice = "expected 0/1, -1/1, true/false or yes/no"
        if not is_valid.all() and (labels.filter(~is_valid) > 1).any():
            advice += "; if it counts the positives among several impressions, name their count with --impressions"
        elif not allow_empty and values.has_nulls() and values.null_count() == (~is_valid).sum():
            advice += "; if it is pending because positives arrive late, pass --label-time and --label-window"
        chunk.raise_on_invalid_row(~is_valid, values, "label", advice)
        if not is_positive.all():
            self._negative = (
                labels[is_positive.fill_null(True).arg_min() or 0] if self._negative is None else self._negative
            )
            advice = f"earlier negatives are {self._negative:.0f}; use either 0 or -1 for negatives, not both"
            chunk.raise_on_invalid_row(~is_positive & (labels != self._negative), values, "label", advice)
        return is_positive


def _check_window_unit(settings: LogSettings) -> None:
    window = settings.label_window or ""
    if settings.period == "number" and not window.isdecimal():
        raise InputError(f"--label-window is {window}, but the times are period numbers; expected a count, such as 7")
    if settings.period != "number" and window.isdecimal():
        raise InputError(f"--label-window is {window}, but the log has dates; expected a unit, as in {window}d")


def _parse_counts(chunk: SourceChunk, label_name: str, impressions_name: str) -> ChunkLabels:
    counts = []
    for name, role in ((label_name, "label"), (impressions_name, "impressions")):
        values = chunk.get_scalar_column(name, role)
        numbers = _cast_to_float(values)
        is_valid = (numbers.is_between(0, MAX_IMPRESSIONS) & (numbers == numbers.floor())).fill_null(False)
        advice = f"with --impressions, expected a count: an integer from 0 to {MAX_IMPRESSIONS:.0e}"
        chunk.raise_on_invalid_row(~is_valid, values, role, advice)
        counts.append(numbers.cast(pl.Int64))
    positives, impressions = counts
    advice = f'that exceeds the row\'s count of impressions, in "{impressions_name}"'
    chunk.raise_on_invalid_row(positives > impressions, chunk.table.get_column(label_name), "label", advice)
    labels = pl.ones(len(positives), pl.Float32, eager=True)
    return ChunkLabels(labels, positive_counts=positives, impression_counts=impressions)


def parse_sample_weights(chunk: SourceChunk, labels: pl.Series, settings: LogSettings) -> pl.Series | None:
    """Return the weight column, with negatives scaled by 1 / negative_rate to undo their downsampling."""
    weights = None
    if settings.weight or VW_IMPORTANCE in chunk.table.columns:
        weights = _parse_in_range(chunk, settings.weight or VW_IMPORTANCE, "weight", MAX_SAMPLE_WEIGHT)
    if settings.negative_rate < 1:
        correction = labels + (1 - labels.cast(pl.Float64)) / settings.negative_rate
        weights = correction if weights is None else weights * correction
    return None if weights is None else weights.cast(pl.Float32)


def parse_baseline(chunk: SourceChunk, name: str) -> pl.Series:
    """Return the logged predictions. An empty cell, where none was logged, becomes null."""
    return _parse_in_range(chunk, name, "baseline", 1, allow_empty=True)


def _parse_in_range(chunk: SourceChunk, name: str, role: str, maximum: float, allow_empty: bool = False) -> pl.Series:
    values = chunk.get_scalar_column(name, role)
    numbers = _cast_to_float(values)
    is_invalid = ~numbers.is_between(0, maximum).fill_null(False)
    if allow_empty and is_invalid.any():
        is_invalid &= remove_name(values).cast(pl.String).str.strip_chars().fill_null("") != ""
    chunk.raise_on_invalid_row(is_invalid, values, role, f"expected a number from 0 to {maximum:g}")
    return numbers


def _cast_to_float(values: pl.Series) -> pl.Series:
    """Return Float64 values, null where a value is not a number."""
    values = remove_name(values)
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        return values.cast(pl.Float64)
    text = values.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    return text.str.strip_chars().cast(pl.Float64, strict=False) if numbers.has_nulls() else numbers
