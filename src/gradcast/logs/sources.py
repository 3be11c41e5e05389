"""One input file or table, read as chunks of rows."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from gradcast.config import Settings, normalize_column_name
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk, summarize_error
from gradcast.logs.path_times import PathTime, find_path_time, split_partition
from gradcast.logs.readers.arrow import ArrowStream, read_arrow_stream, read_lazy_frame
from gradcast.logs.readers.criteo import rename_criteo_columns
from gradcast.logs.readers.dispatch import read_file
from gradcast.logs.readers.frames import is_read_in_batches

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

type Table = pl.DataFrame | pl.LazyFrame | pd.DataFrame | pa.Table | ArrowStream | Sequence[Mapping[str, Any]]
type Data = str | os.PathLike[str] | Table | Sequence[str | os.PathLike[str] | Table]

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, eq=False)
class Source:
    name: str  # the path or URL of a file, or a description of a table; used in messages
    table: pl.DataFrame | pl.LazyFrame | ArrowStream | None = None  # None for a file
    directories: tuple[str, ...] = ()  # the file's directories, outermost first; for a table file, its partitions
    ancestor_count: int = 0  # number of `directories` above the path that the user named
    partition: Mapping[str, str | None] = field(default_factory=dict)  # constant columns, such as day=2024-03-31
    is_table_file: bool = False  # a file of a Delta table, whose name means nothing
    is_live_row: pl.Series | None = None  # a Delta deletion vector; rows beyond its end are live

    @property
    def is_stream(self) -> bool:
        return not isinstance(self.table, pl.DataFrame | pl.LazyFrame | None)

    @cached_property
    def directory_time(self) -> PathTime | None:
        """The time that the directories encode. Above the named path, it counts only if just partitions follow it."""
        time = find_path_time(self.directories)
        if time and all(
            split_partition(name)[0] for name in self.directories[time.last_index + 1 : self.ancestor_count + 1]
        ):
            return time
        return None

    def get_partition_values(self, settings: Settings) -> dict[str, str | None]:
        """Return the constant columns. A directory above the named path gives one only if a setting names its key."""
        ancestors = parse_partitions(self.directories[: self.ancestor_count])
        referenced = settings.list_referenced_columns() if ancestors else set()
        inherited = {key: value for key, value in ancestors.items() if normalize_column_name(key) in referenced}
        return inherited | dict(self.partition)

    def read_chunks(self, settings: Settings, optional_columns: Collection[str] = ()) -> Iterator[SourceChunk]:
        """Yield the rows under their original column names, with the partition columns added.

        Args:
            optional_columns: Normalized names of columns that are empty if a sparse text file has no value for them.
        """
        partition = self.get_partition_values(settings)
        if partition:
            optional_columns = set(optional_columns).difference(map(normalize_column_name, partition))
        row_offset = 0
        for table in self._drop_deleted_rows(self._read_tables(settings, optional_columns)):
            table = rename_criteo_columns(table, settings)
            for name, value in partition.items():
                if normalize_column_name(name) not in map(normalize_column_name, table.columns):
                    table = table.with_columns(pl.lit(value, pl.String).alias(name))
            yield SourceChunk(self.name, row_offset, table)
            row_offset += len(table)

    def _drop_deleted_rows(self, tables: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        row_offset = 0
        for table in tables:
            if self.is_live_row is None:
                yield table
            else:
                is_live = self.is_live_row.slice(row_offset, len(table))
                yield table.filter(is_live.extend_constant(True, len(table) - len(is_live)))
            row_offset += len(table)

    def _read_tables(self, settings: Settings, optional_columns: Collection[str]) -> Iterator[pl.DataFrame]:
        try:
            if self.table is None:
                file_settings = settings.replace(format="parquet") if self.is_table_file else settings
                yield from read_file(self.name, file_settings, optional_columns)
            elif isinstance(self.table, pl.LazyFrame):
                yield from read_lazy_frame(self.table)
            elif isinstance(self.table, pl.DataFrame):
                yield self.table
            else:
                yield from read_arrow_stream(self.table)
        except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            advice = "; check that it is not truncated, or set --format" if self.table is None else ""
            raise InputError(f"{self.name}: cannot be read ({summarize_error(error)}){advice}") from None


@contextmanager
def make_rereadable(data: Data) -> Iterator[Data]:
    """Yield `data` with each Arrow stream replaced by a temporary copy on disk, for a caller that reads it twice."""
    with tempfile.TemporaryDirectory(prefix="gradcast-") as directory:

        def copy_stream(item: Any, index: int) -> Any:
            if not is_read_in_batches(item) or isinstance(item, pl.LazyFrame):
                return item
            paths: list[Path] = []
            for chunk in Source("the table", item).read_chunks(Settings.resolve()):
                paths.append(Path(directory, f"{index}-{len(paths)}.arrow"))
                chunk.table.write_ipc(paths[-1], compression="lz4")
            return pl.scan_ipc(paths, glob=False, hive_partitioning=False)

        if isinstance(data, list | tuple):
            yield [copy_stream(item, index) for index, item in enumerate(data)]
        else:
            yield copy_stream(data, 0)


def parse_partitions(directories: Iterable[str]) -> dict[str, str | None]:
    """Return the column values that directory names such as day=2024-03-31 encode."""
    return {key: None if value == HIVE_NULL else value for key, value in map(split_partition, directories) if key}
