"""Recognizes the files that are not part of a log: markers, documentation, temporary files and copies."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePath

import polars as pl

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs.readers.blocks import COMPRESSION_BY_SUFFIX
from gradcast.logs.readers.dispatch import FORMAT_BY_SUFFIX
from gradcast.logs.sources import Source

_NON_DATA_SUFFIXES = (
    *(".md", ".rst", ".html", ".pdf", ".png", ".jpg", ".toml", ".yaml", ".yml", ".ini"),
    *(".py", ".ipynb", ".sh", ".sql", ".crc", ".md5", ".sha1", ".sha256", ".lock", "_$folder$"),
)
_DOCUMENT_WORDS = "README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|AUTHORS|CITATION"
_DOCUMENT = re.compile(rf"(?i:(?:{_DOCUMENT_WORDS})(?:\.txt|\.cff)?|thumbs\.db)|(?:{_DOCUMENT_WORDS})[-_.].*")
_COMPRESSION = "|".join(map(re.escape, COMPRESSION_BY_SUFFIX))
_BACKUP_WORDS = "bak|bkp|backup|old|orig|save|swp|tmp|temp"
_BACKUP_SUFFIX = re.compile(  # log.csv~, log.csv.bak, log.csv.bak-0301.gz, log.csv.crdownload
    rf"(?:~|\.~\d+~|\.(?:{_BACKUP_WORDS})(?:[-_.]?\d[-_\d]*)?|\.(?:part|partial|filepart|crdownload|download|"
    rf"inprogress|incomplete|_copying_))(?:{_COMPRESSION})?$",
    re.IGNORECASE,
)
_COPY_MARKER = re.compile(  # in a stem: "log (1)", "log - Copy", "Copy of log", "log_old"
    rf"(?: ?\(\d+\)|[-_. ]+\(?(?:copy|{_BACKUP_WORDS})(?:[-_ ]?\d+)?\)?)+$|^copy of ", re.IGNORECASE
)
_BACKUP_DIRECTORY = re.compile(rf"(?:archive|backups|copy|{_BACKUP_WORDS})", re.IGNORECASE)
_MAX_COMPARED_ROWS = 10_000
logger = logging.getLogger("gradcast")


def is_excluded_name(name: str, is_directory: bool) -> bool:
    """Return whether a file or directory is hidden, a marker, documentation, a backup or a temporary file."""
    is_marker = name.startswith("_") and "=" not in name  # such as Spark's _SUCCESS and _temporary
    if is_marker or name.startswith((".", "~$")) or (name.startswith("#") and name.endswith("#")):
        return True
    if is_directory:
        return "=" not in name and _BACKUP_SUFFIX.search(name) is not None
    is_document = _DOCUMENT.fullmatch(name) and FORMAT_BY_SUFFIX.keys().isdisjoint(PurePath(name.lower()).suffixes)
    return bool(is_document or name.lower().endswith(_NON_DATA_SUFFIXES) or _BACKUP_SUFFIX.search(name))


def report_excluded_file(path: PurePath) -> None:
    """Log a backup or temporary file, which may hold rows, unlike a marker or a document."""
    if _BACKUP_SUFFIX.search(path.name):
        logger.info("%s is a backup or a temporary file, and is not read", path)


def drop_copies(sources: list[Source], explicit_names: Collection[str], settings: Settings) -> list[Source]:
    """Keep one of each set of files that have related names and the same rows, such as log.csv and log.csv.gz.

    Args:
        explicit_names: Files that the user named one by one. They are compared only with files of the same format.
    """
    groups: defaultdict[tuple[str, ...], list[Source]] = defaultdict(list)
    for source in sources:
        if source.table is None and not source.is_table_file:
            groups[_get_original_path(source.name, source.name in explicit_names)].append(source)
    copies = set()
    for group in groups.values():
        originals: list[Source] = []
        for source in sorted(group, key=lambda source: (len(source.name), source.name)):
            original = next((other for other in originals if _is_copy(source, other, settings)), None)
            if original is None:
                originals.append(source)
                continue
            if _count_rows(source, settings) > _count_rows(original, settings):  # the file grew after it was copied
                originals[originals.index(original)] = source
                source, original = original, source
            logger.info("%s is a copy of %s, and is not read", source.name, original.name)
            copies.add(source)
    return [source for source in sources if source not in copies]


def _get_original_path(name: str, keeps_format: bool) -> tuple[str, ...]:
    """Return the path's parts without what distinguishes a copy from its original."""
    *directories, file_name = PurePath(name).parts
    path = PurePath(re.sub(rf"(?:{_COMPRESSION})$", "", _BACKUP_SUFFIX.sub("", file_name)))
    file_format = FORMAT_BY_SUFFIX.get(path.suffix.lower(), "")
    stem = _COPY_MARKER.sub("", path.stem if file_format or path.suffix == ".txt" else path.name)
    directories = [_COPY_MARKER.sub("", part) for part in directories if not _BACKUP_DIRECTORY.fullmatch(part)]
    return *directories, stem, file_format * keeps_format


def _is_copy(source: Source, other: Source, settings: Settings) -> bool:
    """Compare the first rows. Raise an InputError if most but not all match: either file may be the current one."""
    first, second = _read_head(source, settings), _read_head(other, settings)
    if set(first.columns) != set(second.columns) or first.is_empty() or second.is_empty():
        return False
    row_count = min(len(first), len(second))
    comparisons = []
    for column in first.head(row_count):
        other_column = second.get_column(column.name).head(row_count)
        if column.dtype == other_column.dtype:
            comparisons.append(column.eq_missing(other_column))
        elif all(dtype == pl.String or dtype.is_integer() for dtype in (column.dtype, other_column.dtype)):
            comparisons.append(column.cast(pl.String).eq_missing(other_column.cast(pl.String)))
        elif all(dtype == pl.String or dtype.is_numeric() for dtype in (column.dtype, other_column.dtype)):
            comparisons.append(
                column.cast(pl.Float32, strict=False).eq_missing(other_column.cast(pl.Float32, strict=False))
            )
    if 2 * len(comparisons) <= first.width:  # the text of times and lists differs between formats
        return False
    match_count = pl.select(pl.all_horizontal(comparisons).sum()).item()
    if first.schema == second.schema and match_count < row_count and first.n_unique() == len(first):
        match_count = min(first.hash_rows().is_in(second.hash_rows().implode()).sum(), row_count - 1)  # in any order
    if row_count / 2 < match_count < row_count:
        raise InputError(f"{source.name} and {other.name} are versions of the same rows; remove one, or name the other")
    return bool(match_count == row_count)


def _read_head(source: Source, settings: Settings) -> pl.DataFrame:
    chunk = next(source.read_chunks(settings.fork_column_formats()), None)
    return chunk.table.head(_MAX_COMPARED_ROWS) if chunk else pl.DataFrame()


def _count_rows(source: Source, settings: Settings) -> int:
    return sum(len(chunk.table) for chunk in source.read_chunks(settings.fork_column_formats()))
