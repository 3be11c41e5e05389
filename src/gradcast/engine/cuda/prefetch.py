"""Pack and upload the next chunk of batches while the GPU works on the current one."""

from collections.abc import Iterator

import numpy as np
import torch

from gradcast.engine.cuda.device import DEVICE, INTERPRETED, device_module
from gradcast.engine.cuda.packing import PackedBatchShape, pack_batches
from gradcast.native.threads import parallel_for_ranges
from gradcast.sparse import BatchSchedule

STEPS_PER_GRAPH = 8  # a chunk of more steps than this has a multiple of it
_WORDS_PER_CHUNK = 1 << 24  # 64 MiB
_MIN_WORDS_PER_THREAD = 1 << 19  # less work than this costs less than waking a thread
_CHUNK_COUNT = 3  # one is being packed, one uploaded and one trained on


class BatchPrefetcher:
    """Step s finds its packed batch in `ring[s % len(ring)]`, so memory does not grow with the epoch's length."""

    def __init__(self, batches: BatchSchedule, first_step: int, seed: np.uint64, thread_count: int) -> None:
        self.batches, self.first_step, self.seed, self.thread_count = batches, first_step, seed, thread_count
        self.shape = PackedBatchShape.from_batches(batches)
        max_steps = max(1, _WORDS_PER_CHUNK // self.shape.word_count)
        self.steps_per_chunk = max_steps // STEPS_PER_GRAPH * STEPS_PER_GRAPH or max_steps
        ring_shape = min(_CHUNK_COUNT * self.steps_per_chunk, batches.step_count), self.shape.word_count
        self.pinned_ring = torch.empty(ring_shape, dtype=torch.int32, pin_memory=not INTERPRETED)
        self.ring = torch.empty(ring_shape, dtype=torch.int32, device=DEVICE)

    def __iter__(self) -> Iterator[range]:
        """Yield the steps of each uploaded chunk, for the caller to enqueue on the current stream."""
        copy_stream = device_module.Stream()
        consumed_events = [device_module.Event() for _ in range(_CHUNK_COUNT)]
        copy_stream.wait_stream(device_module.current_stream())
        for chunk_index, start in enumerate(range(0, self.batches.step_count, self.steps_per_chunk)):
            steps = range(start, min(start + self.steps_per_chunk, self.batches.step_count))
            slots = slice(start % len(self.ring), start % len(self.ring) + len(steps))
            consumed_events[chunk_index % _CHUNK_COUNT].synchronize()  # blocks only if the host is a whole ring ahead
            self._pack_chunk(self.pinned_ring[slots].numpy().view(np.uint32), start)
            with device_module.stream(copy_stream):
                self.ring[slots].copy_(self.pinned_ring[slots], non_blocking=True)
            device_module.current_stream().wait_stream(copy_stream)
            yield steps
            consumed_events[chunk_index % _CHUNK_COUNT].record()

    def _pack_chunk(self, output: np.ndarray, chunk_start: int) -> None:
        rows = self.batches.rows
        arrays = rows.feature_ids, rows.bags, rows.labels, rows.sample_weights, self.batches.order

        def pack_range(start: int, stop: int) -> None:
            offsets, first_step = self.batches.offsets[chunk_start + start :], self.first_step + chunk_start + start
            pack_batches(output[start:stop], self.shape, arrays, offsets, first_step, self.seed)

        min_steps_per_thread = 1 + _MIN_WORDS_PER_THREAD // self.shape.word_count
        parallel_for_ranges(pack_range, len(output), self.thread_count, min_steps_per_thread)
