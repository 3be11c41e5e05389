"""Run a tower on the GPU: DeepFM's MLP in Triton, or any module in torch."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, ClassVar

import torch
from triton import cdiv, next_power_of_2

from gradcast.engine.cuda import mlp
from gradcast.engine.cuda.device import COMPILER_OPTIONS, allocate_zeros
from gradcast.engine.cuda.packing import HEADER_SIZE
from gradcast.engine.cuda.prefetch import BatchPrefetcher
from gradcast.engine.mlp_layout import BIAS_ROWS, LAYER_PADDING, MlpParameters
from gradcast.engine.torch_tower.tower import TorchTower
from gradcast.native.simd import round_up

# TF32 has a 10-bit mantissa, which suffices for gradients. Served logits should match the CPU's, so they use 3 × TF32.
TRAINING_PRECISION, SCORING_PRECISION = "tf32", "tf32x3"
_MAX_SPLIT_COUNT = 32


class DeviceBuffers:
    """The tensors that the embedding kernels and the tower exchange during one step."""

    def __init__(self, prefetcher: BatchPrefetcher, padded_dim: int, has_tower: bool) -> None:
        self.prefetcher, self.padded_dim, self.row_count = prefetcher, padded_dim, prefetcher.shape.row_count
        self.cursor = allocate_zeros(2, dtype=torch.int32)
        self.ring_arguments = prefetcher.ring, self.cursor, prefetcher.shape.word_count
        # Each field's embedding is stored for a tower, and for bags, whose pooled embeddings are in no table.
        width = round_up(prefetcher.shape.field_count * padded_dim, LAYER_PADDING) + LAYER_PADDING
        self.pooled_stride = width if has_tower or prefetcher.shape.member_count else 0
        self.pooled, self.pooled_grads = (allocate_zeros(self.row_count, self.pooled_stride or 1) for _ in range(2))
        self.logits, self.logit_grads = allocate_zeros(self.row_count), allocate_zeros(self.row_count)


class TowerRunner(ABC):
    is_capturable: ClassVar[bool]  # whether a step can be captured in a CUDA graph

    def __init__(self, weights: torch.Tensor, buffers: DeviceBuffers, split_count: int) -> None:
        self.weights, self.buffers = weights, buffers
        self.partial_grads = allocate_zeros(split_count, weights.shape[1])  # one gradient per split of the batch

    @abstractmethod
    def add_logits(self, row_count: int, scale: float) -> None:
        """Add `scale` times the tower's output to `buffers.logits`."""

    @abstractmethod
    def backward(self, step: int, row_count: int) -> None:
        """Given the FM's `buffers.logits`, compute `buffers.logit_grads` and `buffers.pooled_grads`."""

    def update_weights(self, learning_rate: float) -> None:
        split_count, weight_count = self.partial_grads.shape
        mlp.update_weights[(cdiv(weight_count, 128),)](
            *self.buffers.ring_arguments, self.weights, self.partial_grads, weight_count, split_count, learning_rate,
            BLOCK_SPLITS=next_power_of_2(split_count), BLOCK_SIZE=128, **COMPILER_OPTIONS,
        )  # fmt: skip


class MlpRunner(TowerRunner):
    is_capturable = True

    def __init__(self, layout: MlpParameters, weights: torch.Tensor, buffers: DeviceBuffers, dropout: float) -> None:
        row_count, widths = buffers.row_count, layout.layer_widths.tolist()
        self.split_rows = max(128, next_power_of_2(cdiv(row_count, _MAX_SPLIT_COUNT)))
        super().__init__(weights, buffers, cdiv(row_count, self.split_rows))
        self.dropout = dropout
        self.layer_shapes = list(pairwise(widths))  # (in_features, out_features)
        self.layer_weights = [weights[0, offset:] for offset in layout.layer_offsets[:-1].tolist()]
        self.layer_grads = [self.partial_grads[0, offset:] for offset in layout.layer_offsets[:-1].tolist()]
        # inputs[i] is the input of layer i, and grads[i] is its gradient; grads[-1] is the output's.
        self.inputs = [buffers.pooled, *(allocate_zeros(row_count, width + LAYER_PADDING) for width in widths[1:-1])]
        self.grads = [buffers.pooled_grads, *(allocate_zeros(row_count, width + LAYER_PADDING) for width in widths[1:])]
        for inputs in self.inputs:
            inputs[:, -LAYER_PADDING] = 1  # the bias column

    def _choose_tiling(self, column_count: int, precision: str) -> tuple[tuple[int, int], dict[str, Any]]:
        """Return the grid and launch options of a product: small tiles, unless large ones occupy the whole GPU."""
        output_size = self.buffers.row_count * column_count
        m, n = (128, 128) if output_size >= 1 << 22 else (64, 64) if output_size >= 1 << 18 else (16, 32)
        options = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 32 if m > 16 else 64, "PRECISION": precision}
        options |= COMPILER_OPTIONS
        return (self.buffers.row_count // m, cdiv(column_count, n)), options | {"num_warps": 8 if m == 128 else 4}

    def _forward(self, scale: float, training: bool) -> None:
        buffers = self.buffers
        for layer, (in_features, out_features) in enumerate(self.layer_shapes[:-1]):
            grid, options = self._choose_tiling(out_features, TRAINING_PRECISION if training else SCORING_PRECISION)
            mlp.forward_layer[grid](
                *buffers.ring_arguments, self.inputs[layer], self.layer_weights[layer], self.inputs[layer + 1],
                in_features, out_features, layer, len(self.layer_shapes), self.dropout, **options,
            )  # fmt: skip
        in_features = self.layer_shapes[-1][0]
        lanes = next_power_of_2(in_features)
        block_rows = max(1, 512 // lanes)
        mlp.run_output_layer[(buffers.row_count // block_rows,)](
            *buffers.ring_arguments, buffers.row_count, self.inputs[-1], self.layer_weights[-1], buffers.logits,
            buffers.logit_grads, self.grads[-1], self.grads[-2], scale,
            in_features, self.dropout, training, block_rows, lanes, **COMPILER_OPTIONS,
        )  # fmt: skip

    def add_logits(self, row_count: int, scale: float) -> None:
        self._forward(scale, training=False)

    def backward(self, step: int, row_count: int) -> None:
        self._forward(1.0, training=True)
        for layer, (in_features, out_features) in reversed(list(enumerate(self.layer_shapes[:-1]))):
            grid, options = self._choose_tiling(in_features, TRAINING_PRECISION)
            tensors = self.grads[layer + 1], self.layer_weights[layer], self.inputs[layer], self.grads[layer]
            mlp.backward_layer[grid](*tensors, in_features, out_features, layer, self.dropout, **options)

    def update_weights(self, learning_rate: float) -> None:
        split_count, weight_count = self.partial_grads.shape
        for layer, (in_features, out_features) in enumerate(self.layer_shapes):
            block_n = min(64, next_power_of_2(out_features))
            mlp.compute_weight_grads[(cdiv(in_features + BIAS_ROWS, 64), cdiv(out_features, block_n), split_count)](
                self.inputs[layer], self.grads[layer + 1], self.layer_grads[layer], self.buffers.row_count,
                weight_count, in_features, out_features, self.split_rows, TRAINING_PRECISION,
                BLOCK_M=64, BLOCK_N=block_n, BLOCK_K=32, **COMPILER_OPTIONS,
            )  # fmt: skip
        super().update_weights(learning_rate)


class TorchTowerRunner(TowerRunner):
    is_capturable = False  # a module may branch on its data, and must not see the padding rows

    def __init__(self, tower: TorchTower, weights: torch.Tensor, buffers: DeviceBuffers) -> None:
        super().__init__(weights, buffers, 1)
        self.module = tower.bind_weights(weights[0])

    def add_logits(self, row_count: int, scale: float) -> None:
        self.buffers.logits[:row_count] += scale * self.module.compute_logits(self.buffers.pooled[:row_count])

    def backward(self, step: int, row_count: int) -> None:
        buffers, prefetcher = self.buffers, self.buffers.prefetcher
        words = prefetcher.ring[step % len(prefetcher.ring), HEADER_SIZE:][: 2 * buffers.row_count]
        labels, sample_weights = words.view(torch.float32).view(2, -1)
        tensors = buffers.pooled, buffers.logits, labels, sample_weights, buffers.pooled_grads
        buffers.logit_grads[:row_count] = self.module.backward(
            prefetcher.first_step + step, self.partial_grads[0], *(tensor[:row_count] for tensor in tensors)
        )
