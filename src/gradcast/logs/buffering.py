"""Keeps a log's rows between validation and iteration, in bounded memory."""

import os
import pickle
import tempfile
from collections import defaultdict
from typing import IO

from gradcast.errors import InputError
from gradcast.logs import limits
from gradcast.logs.dictionary import DictionaryTable
from gradcast.logs.partitioning import PartitionedChunk

_SPILL_BATCH_FRACTION = 0.25  # of MAX_BUFFER_BYTES; batching avoids tiny writes if each chunk has many periods

type _Partitions = defaultdict[int, list[DictionaryTable]]  # by period number


class PeriodBuffer:
    """Groups rows by period. The first MAX_BUFFER_BYTES stay in memory, and the rest go to a temporary file.

    The file is anonymous, so the operating system deletes it even if the process is killed.
    """

    def __init__(self) -> None:
        self._retained: _Partitions = defaultdict(list)
        self._retained_bytes = 0
        self._file: IO[bytes] | None = None
        self._offsets: defaultdict[int, list[int]] = defaultdict(list)  # of each period's partitions in the file
        self._batch: _Partitions = defaultdict(list)  # later than those, and not written yet
        self._batch_bytes = 0

    def add_chunk(self, chunk: PartitionedChunk, is_resident: bool) -> None:
        """A resident chunk comes from the caller's in-memory table, and does not count toward the limit."""
        byte_count = 0 if is_resident else chunk.table.byte_count
        if self._batch_bytes > _SPILL_BATCH_FRACTION * limits.MAX_BUFFER_BYTES:
            self._spill_batch()
        if self._retained_bytes <= limits.MAX_BUFFER_BYTES:
            partitions = self._retained
            self._retained_bytes += byte_count
        else:
            partitions = self._batch
            self._batch_bytes += byte_count
        for period_number, partition in chunk.iter_partitions():
            partitions[period_number].append(partition)

    def read_period(self, period_number: int) -> DictionaryTable:
        """Return the rows of one period, in insertion order."""
        spilled = list(map(self._read_partition, self._offsets.get(period_number, ())))
        table = DictionaryTable.concatenate([*self._retained[period_number], *spilled, *self._batch[period_number]])
        if not spilled:  # later passes need not join the partitions again
            self._retained[period_number], self._batch[period_number] = [table], []
        return table

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _read_partition(self, offset: int) -> DictionaryTable:
        assert self._file
        self._file.seek(offset)
        return pickle.load(self._file)

    def _spill_batch(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="gradcast-")  # noqa: SIM115
            for period_number, partitions in self._batch.items():
                self._offsets[period_number].append(self._file.seek(0, os.SEEK_END))
                pickle.dump(DictionaryTable.concatenate(partitions), self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            advice = "set TMPDIR to a directory with enough free space for the log"
            raise InputError(f"cannot buffer this log in {tempfile.gettempdir()}: {error.strerror}; {advice}") from None
        self._batch.clear()
        self._batch_bytes = 0
