"""Memory layout and initialization of DeepFM's MLP, shared by the CPU and CUDA kernels."""

from itertools import pairwise

import numpy as np

from gradcast.native.hashing import derive_seed
from gradcast.native.simd import allocate_aligned, round_up
from gradcast.native.types import Float32Array, Int64Array

LAYER_PADDING = 16  # layer widths are zero-padded to a multiple of this
BIAS_ROWS = 4  # rows after a layer's weight matrix: its bias, and three of padding


class MlpParameters:
    """An MLP on the concatenated embeddings. With no `hidden` layers it is empty, and the model is an FM."""

    def __init__(self, hidden: tuple[int, ...], dim: int, field_count: int) -> None:
        self.hidden, self.dim, self.field_count = hidden, dim, field_count
        sizes = (max(field_count, 1) * round_up(dim), *hidden, 1) if hidden else ()
        self.layer_widths: Int64Array = np.array([round_up(size, LAYER_PADDING) for size in sizes], np.int64)
        lengths = [(in_width + BIAS_ROWS) * out_width for in_width, out_width in pairwise(self.layer_widths.tolist())]
        self.layer_offsets: Int64Array = np.cumsum([0, *lengths])
        self.weights = allocate_aligned(3, int(self.layer_offsets[-1]))  # the weights and Adam's two moments

    def get_layer_views(self, flat: Float32Array) -> list[tuple[Float32Array, Float32Array]]:
        """Return unpadded views of each layer's weights (in, out) and bias (out,) in `flat`.

        The first layer's weights have the shape (field_count, dim, out).
        """
        views = []
        sizes = (0, *self.hidden, 1)
        for layer, (in_width, out_width) in enumerate(pairwise(self.layer_widths.tolist())):
            matrix = flat[self.layer_offsets[layer] : self.layer_offsets[layer + 1]].reshape(-1, out_width)
            weights = matrix[: sizes[layer]]
            if layer == 0:
                shape = self.field_count, round_up(self.dim), out_width
                weights = matrix[: shape[0] * shape[1]].reshape(shape)[:, : self.dim]
            views.append((weights[..., : sizes[layer + 1]], matrix[in_width, : sizes[layer + 1]]))
        return views

    def grow_fields(self, field_count: int, seed: int) -> "MlpParameters":
        """Return this MLP with inputs for `field_count` fields. New weights are uniform in ±1/√fan_in, as in torch."""
        grown = MlpParameters(self.hidden, self.dim, field_count)
        generator = np.random.Generator(np.random.PCG64(derive_seed(seed, "tower")))
        for weights, bias in grown.get_layer_views(grown.weights[0]):
            bound = (weights.size / bias.size or 1) ** -0.5
            weights[...] = (2 * generator.random(weights.shape) - 1) * bound
            bias[...] = (2 * generator.random(bias.shape) - 1) * bound
        for old_flat, new_flat in zip(self.weights, grown.weights, strict=True) if self.field_count else ():
            layer_pairs = zip(self.get_layer_views(old_flat), grown.get_layer_views(new_flat), strict=True)
            for (old_weights, old_bias), (new_weights, new_bias) in layer_pairs:
                new_weights[: len(old_weights)] = old_weights
                new_bias[...] = old_bias
        return grown
