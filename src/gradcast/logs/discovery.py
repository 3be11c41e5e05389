"""Expands the paths, directories, globs, URLs and tables that the user passes into a list of sources."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

import polars as pl

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.fork import require_polars_threads
from gradcast.logs.chunk import summarize_error
from gradcast.logs.file_filters import drop_copies, is_excluded_name, report_excluded_file
from gradcast.logs.path_times import split_partition
from gradcast.logs.readers.blocks import is_url
from gradcast.logs.readers.dispatch import infer_format
from gradcast.logs.readers.frames import convert_to_polars, is_read_in_batches
from gradcast.logs.sources import Data, Source, parse_partitions
from gradcast.logs.table_formats import detect_table_format, list_table_files

_TABLE_FILE_NAME = re.compile(r"^part-|[0-9a-f]{8}(-[0-9a-f]{4}){3}")  # as the writers of table formats name them
logger = logging.getLogger("gradcast")


def find_sources(data: Data | Sequence[Source], settings: Settings) -> list[Source]:
    """Return each source once, in the order given. A directory or glob expands in natural order: day_9, day_10."""
    require_polars_threads()
    is_list_of_inputs = isinstance(data, list | tuple) and not (data and isinstance(data[0], Mapping))
    items: list[Any] = list(data) if is_list_of_inputs else [data]  # type: ignore[arg-type]
    if items and all(isinstance(item, Source) for item in items):
        return items
    lister = _FileLister(settings)
    sources: dict[object, Source] = {}
    for index, item in enumerate(items):
        if not isinstance(item, str | os.PathLike):
            name = f"table {index + 1}" if len(items) > 1 else "the table"
            is_reread = settings.split and not isinstance(item, pl.LazyFrame)  # --split counts the rows first
            table = item if is_read_in_batches(item) and not is_reread else convert_to_polars(item, name)
            sources[index] = Source(name, table)
            continue
        for source in lister.list_files(os.fspath(item), is_only_input=len(items) == 1):
            key = source.name if is_url(source.name) else Path(source.name).resolve()
            if key in sources:
                logger.info("%s is listed twice, and is read once", source.name)
            sources.setdefault(key, source)
    if not sources:
        raise InputError("no data was given; pass a file, a directory or a glob such as 'logs/*.parquet'")
    if len(sources) == 1:
        return list(sources.values())
    return _add_varying_partitions(drop_copies(list(sources.values()), lister.explicit_names, settings))


class _FileLister:
    """Lists the data files of paths, globs and URLs. It reads the log of each Delta table once."""

    def __init__(self, settings: Settings) -> None:
        self.explicit_names: set[str] = set()  # files that were named, not found
        self._settings = settings
        self._table_formats: dict[Path, str | None] = {}  # by directory
        self._table_files: dict[Path, dict[Path, Source]] = {}  # by table root, then by absolute path

    def list_files(self, pattern: str, is_only_input: bool) -> list[Source]:
        """With several inputs, which a shell may have expanded from a glob, one that is not data gives no files."""
        try:
            sources = self._list_remote_files(pattern) if is_url(pattern) else self._list_local_files(pattern)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(f"{pattern}: cannot be read ({summarize_error(error)})") from None
        path = Path(pattern)
        is_stale = not sources and path.is_file()
        if not is_only_input and (is_stale or _is_job_artifact(path)):
            logger.info("%s is not part of the log, and is not read", pattern)
            return []
        if not sources:
            problem = "this directory has no data files" if path.is_dir() else "there is no such file"
            raise InputError(f"{pattern}: {'its Delta table no longer has this file' if is_stale else problem}")
        sources = sorted({source.name: source for source in sources}.values(), key=lambda source: source.name)
        return sorted(sources, key=_get_natural_sort_key)  # the first sort breaks ties: day_01, day_1

    def _list_local_files(self, pattern: str) -> list[Source]:
        path = Path(pattern).expanduser()
        if path.exists():
            matches = [path]
            root_depth = len(path.parts)
            if not path.is_dir():
                self.explicit_names.add(str(path))
        else:
            root_depth = _count_literal_parts(path.parts)
            matches = [
                match
                for match in map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
                if not _has_excluded_part(match.parts[root_depth:], path.parts[root_depth:], match.is_dir())
            ]
        return [source for match in matches for source in self._walk_files(match, root_depth)]

    def _walk_files(self, path: Path, root_depth: int) -> Iterator[Source]:
        """`root_depth` is the number of parts of the path that the user named."""
        if not path.is_dir():
            table_files = self._find_table_files(path) if _TABLE_FILE_NAME.search(path.name) else None
            if table_files is None:
                yield _create_source(str(path), root_depth)
            elif source := table_files.get(path.resolve()):
                yield source
        elif self._get_table_format(path.resolve()):
            outer_partition = parse_partitions(path.parts[max(root_depth - 1, 0) :])
            for source in (self._find_table_files(path) or {}).values():
                yield replace(source, partition=outer_partition | dict(source.partition))
        else:
            for child in path.iterdir():
                if is_excluded_name(child.name, child.is_dir()):
                    report_excluded_file(child)
                else:
                    yield from self._walk_files(child, root_depth)

    def _find_table_files(self, path: Path) -> dict[Path, Source] | None:
        """Return the live files of the table that contains `path`, or None if there is no such table."""
        path = path.resolve()
        for root in (path, *path.parents) if path.is_dir() else path.parents:
            if table_format := self._get_table_format(root):
                if root not in self._table_files:
                    sources = list_table_files(str(root), table_format)
                    self._table_files[root] = {Path(source.name).resolve(): source for source in sources}
                return self._table_files[root]
        return None

    def _get_table_format(self, directory: Path) -> str | None:
        if directory not in self._table_formats:
            self._table_formats[directory] = detect_table_format(str(directory))
        return self._table_formats[directory]

    def _list_remote_files(self, url: str) -> list[Source]:
        if url.startswith("http") or not (url.endswith("/") or "*" in url):
            self.explicit_names.add(url)
            return [_create_source(url, len(PurePath(url).parts))]
        pattern = url + "**/*.parquet" if url.endswith("/") else url
        root = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
        table_root = root
        while split_partition(table_root.rpartition("/")[2])[0]:
            table_root = table_root.rpartition("/")[0]
        if table_format := detect_table_format(table_root):
            sources = list_table_files(table_root, table_format)
            return [source for source in sources if fnmatchcase(source.name, pattern.replace("**/", "*"))]
        file_format = infer_format(pattern, self._settings)
        if file_format == "parquet":
            scan = pl.scan_parquet(
                pattern, schema={}, extra_columns="ignore", hive_partitioning=False, include_file_paths="FILE"
            )
        elif file_format == "arrow":
            scan = pl.scan_ipc(pattern, hive_partitioning=False, include_file_paths="FILE")
        else:
            scan = pl.scan_lines(pattern, include_file_paths="FILE")
        root_depth = len(PurePath(root).parts)
        return [
            _create_source(name, root_depth)
            for name in scan.select(pl.col("FILE").unique()).collect().to_series()
            if not _has_excluded_part(PurePath(name).parts[root_depth:], PurePath(pattern).parts[root_depth:], False)
        ]


def _create_source(name: str, root_depth: int) -> Source:
    directories = PurePath(name).parts[:-1]
    ancestor_count = max(root_depth - 1, 0)
    partition = parse_partitions(directories[ancestor_count:])
    return Source(name, directories=directories, ancestor_count=ancestor_count, partition=partition)


def _add_varying_partitions(sources: list[Source]) -> list[Source]:
    """Make columns of the partitions above the named paths that differ between them, as after a shell's glob."""
    partitions = {source: parse_partitions(source.directories[: source.ancestor_count]) for source in sources}
    values_by_key: dict[str, set[str | None]] = {}
    for source, partition in partitions.items():
        for key, value in (partition | dict(source.partition)).items():
            values_by_key.setdefault(key, set()).add(value)
    result = []
    for source, partition in partitions.items():
        varying = {key: value for key, value in partition.items() if len(values_by_key[key]) > 1}
        result.append(replace(source, partition=varying | dict(source.partition)))
    return result


def _count_literal_parts(parts: Sequence[str]) -> int:
    return len(list(takewhile(lambda part: not re.search(r"[*?[]", part), parts)))


def _has_excluded_part(parts: Sequence[str], pattern_parts: Sequence[str], is_directory: bool) -> bool:
    """Return whether a glob matched an excluded name that it did not ask for, as `*.bak` and `_staging` do."""
    requested = [pattern for pattern in pattern_parts if is_excluded_name(pattern, is_directory=False)]
    return any(
        is_excluded_name(part, is_directory or index < len(parts) - 1)
        and not any(fnmatchcase(part, pattern) for pattern in requested)
        for index, part in enumerate(parts)
    )


def _is_job_artifact(path: Path) -> bool:
    return "_temporary" in path.parts or path.name in ("_SUCCESS", "_delta_log", "_metadata", "_common_metadata")


def _get_natural_sort_key(source: Source) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", source.name))]
