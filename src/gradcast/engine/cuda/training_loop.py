"""Launch each step's kernels in order, for one epoch of training or scoring."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from triton import next_power_of_2

from gradcast.config import LearningRates
from gradcast.engine.cuda import embedding
from gradcast.engine.cuda.device import COMPILER_OPTIONS, INTERPRETED, allocate_zeros, copy_to_device, device_module
from gradcast.engine.cuda.prefetch import STEPS_PER_GRAPH
from gradcast.engine.cuda.towers import DeviceBuffers, TowerRunner

_TILE_SIZE = 2048  # values that one Triton program holds


class DeviceTables(NamedTuple):
    """The same layout as the CPU's `EmbeddingTables`."""

    embeddings: torch.Tensor
    linear: torch.Tensor


class KernelLauncher:
    def __init__(self, tables: DeviceTables, buffers: DeviceBuffers, tower: TowerRunner | None) -> None:
        self.tables, self.buffers, self.tower, self.prefetcher = tables, buffers, tower, buffers.prefetcher
        shape = self.prefetcher.shape
        self.lanes = next_power_of_2(buffers.padded_dim)
        self.constants = {"FIELDS": shape.field_count, "DIM": buffers.padded_dim, "LANES": self.lanes}
        self.constants |= {"STRIDE": tables.embeddings.shape[1], "HAS_BAGS": shape.member_count > 0}
        self.constants |= COMPILER_OPTIONS
        self.batch_arguments = *buffers.ring_arguments, shape.row_count, shape.member_count
        self.embedding_sums = allocate_zeros(shape.row_count, buffers.padded_dim)
        self.batch_sizes = np.diff(self.prefetcher.batches.offsets).tolist()

    def _gather_embeddings(self, scale: float, training: bool) -> None:
        buffers = self.buffers
        block_fields = min(next_power_of_2(self.prefetcher.shape.field_count), _TILE_SIZE // self.lanes)
        block_rows = min(128, _TILE_SIZE // (block_fields * self.lanes))
        embedding.gather_embeddings[(buffers.row_count // block_rows,)](
            *self.batch_arguments, *self.tables, buffers.pooled, self.embedding_sums, buffers.logits,
            buffers.logit_grads, scale, **self.constants, LINEAR_STRIDE=self.tables.linear.shape[1],
            POOLED_STRIDE=buffers.pooled_stride, TRAINING=training, BLOCK_ROWS=block_rows, BLOCK_FIELDS=block_fields,
        )  # fmt: skip

    def compute_logits(self, scale: float) -> torch.Tensor:
        logits = allocate_zeros(len(self.batch_sizes), self.batch_sizes[0])
        for steps in self.prefetcher:
            for step in steps:
                self.buffers.cursor.fill_(step % len(self.prefetcher.ring))
                self._gather_embeddings(scale, training=False)
                if self.tower:
                    self.tower.add_logits(self.batch_sizes[step], scale)
                logits[step] = self.buffers.logits[: self.batch_sizes[0]]
        return logits.ravel()[: sum(self.batch_sizes)]

    def train(self, rates: LearningRates, fields: list[str], use_adam: bool) -> None:
        buffers, tower, entry_count = self.buffers, self.tower, self.prefetcher.shape.entry_count
        linear_rates = copy_to_device(np.array([*map(rates.get_field_rate, fields), rates.bias], np.float32))
        grad_sums = [allocate_zeros(entry_count, width, dtype=torch.int64) for width in (buffers.padded_dim, 1)]
        block_entries = min(128, _TILE_SIZE // 4 // self.lanes)
        tower_stream = device_module.Stream()

        def launch_step(step: int) -> None:
            self._gather_embeddings(1.0, training=True)
            if tower:
                tower.backward(step, self.batch_sizes[step])
                tower_stream.wait_stream(device_module.current_stream())
                with device_module.stream(tower_stream):  # the tower and the tables are updated concurrently
                    tower.update_weights(rates.tower)
            embedding.scatter_gradients[(entry_count // block_entries,)](
                *self.batch_arguments, *self.tables, buffers.pooled, buffers.pooled_grads, self.embedding_sums,
                buffers.logit_grads, *grad_sums, **self.constants, POOLED_STRIDE=buffers.pooled_stride,
                HAS_TOWER=tower is not None, BLOCK_ENTRIES=block_entries,
            )  # fmt: skip
            embedding.update_tables[(1 + entry_count // block_entries,)](
                *self.batch_arguments, len(self.prefetcher.ring), *self.tables, buffers.logit_grads, *grad_sums,
                linear_rates, rates.factors, **self.constants, ADAM=use_adam, BLOCK_ENTRIES=block_entries,
            )  # fmt: skip
            if tower:
                device_module.current_stream().wait_stream(tower_stream)

        is_capturable = not INTERPRETED and (tower is None or tower.is_capturable)
        use_graph = is_capturable and len(self.batch_sizes) >= 4 * STEPS_PER_GRAPH
        graph = None
        for steps in self.prefetcher:
            for start in steps[::STEPS_PER_GRAPH]:
                group = range(start, min(start + STEPS_PER_GRAPH, steps.stop))
                # The first group compiles the kernels, which is not possible during a capture.
                if use_graph and start > 0 and len(group) == STEPS_PER_GRAPH:
                    graph = graph or _capture_graph(launch_step, group)
                    graph.replay()
                else:
                    for step in group:
                        launch_step(step)


def _capture_graph(launch_step: Callable[[int], None], steps: range) -> torch.cuda.CUDAGraph:
    """Record `steps` without running them. Launching a kernel from Python takes longer than the kernel itself."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        for step in steps:
            launch_step(step)
        graph.capture_end()
    return graph
