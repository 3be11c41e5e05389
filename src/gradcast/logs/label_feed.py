"""Reads a feed of conversions: files or tables with the --row-id and --label-time columns."""

from dataclasses import dataclass

import numpy as np

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs.columns import normalize_columns
from gradcast.logs.discovery import find_sources
from gradcast.logs.label_times import LabelTimeParser
from gradcast.logs.period import NO_LABEL_TIME
from gradcast.logs.readers.blocks import EncodingError
from gradcast.logs.row_ids import hash_row_ids
from gradcast.logs.sources import Data, Source
from gradcast.native.types import Int64Array, UInt64Array


@dataclass(frozen=True)
class LabelFeed:
    """Conversions in input order, including repeated ones. No label window has been applied."""

    row_ids: UInt64Array  # hashes, as in `RawPeriod`
    label_times: Int64Array  # timestamps, or period numbers
    source_counts: tuple[int, ...]  # the number of conversions in each file or table

    def __len__(self) -> int:
        return len(self.row_ids)


def read_label_feed(data: Data, settings: Settings) -> LabelFeed:
    """Read the rows that have a label time. Other columns are ignored, and each file's format is inferred.

    Args:
        data: Paths, directories, globs, URLs or tables. They may have no rows.
        settings: The model's settings, with the `period` and `time_format` of its log.
    """
    if not settings.row_id or not settings.label_time:
        raise InputError("--labels requires a model with --row-id, --label-time and --label-window")
    reader_settings = Settings.resolve(timezone=settings.timezone, encoding=settings.encoding).replace(
        row_id=settings.row_id, label_time=settings.label_time
    )
    parts = [_read_source(source, settings, reader_settings) for source in find_sources(data, reader_settings)]
    return LabelFeed(
        np.concatenate([part.row_ids for part in parts]),
        np.concatenate([part.label_times for part in parts]),
        tuple(map(len, parts)),
    )


def _read_source(source: Source, settings: Settings, reader_settings: Settings) -> LabelFeed:
    """Try several encodings, because a feed comes from another system than the log. A stream is read only once."""
    encodings = ("utf-8", settings.encoding, "cp1252", "utf-16")
    errors = []
    for encoding in [settings.encoding] if source.is_stream else dict.fromkeys(encodings):
        try:
            return _read_chunks(source, settings, reader_settings.replace(encoding=encoding))
        except EncodingError as error:
            errors.append(error)
    raise errors[0]


def _read_chunks(source: Source, settings: Settings, reader_settings: Settings) -> LabelFeed:
    assert settings.row_id
    row_ids, label_times = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
    parser = LabelTimeParser(settings)
    for chunk in map(normalize_columns, source.read_chunks(reader_settings.fork_column_formats())):
        if len(chunk.table):
            times = parser.parse(chunk)
            has_time = times != NO_LABEL_TIME
            row_ids.append(hash_row_ids(chunk, settings.row_id)[has_time])
            label_times.append(times[has_time])
    return LabelFeed(np.concatenate(row_ids), np.concatenate(label_times), (sum(map(len, row_ids)),))
