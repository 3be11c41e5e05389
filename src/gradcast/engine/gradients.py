"""Inner products of gradients."""

import numpy as np

from gradcast.engine.model import Parameters
from gradcast.native.linalg import accumulate_inner_products
from gradcast.native.types import Float64Array


def compute_inner_products(gradients: Parameters, scales: Parameters | None = None) -> Float64Array:
    """Return the Gram matrix of the result of `Model.compute_gradients`, each multiplied elementwise by `scales`."""
    count = len(gradients.linear_weights)
    products = np.zeros((count, count))
    for group, stacked in enumerate(gradients):
        group_scales = np.zeros(0, np.float32) if scales is None else scales[group].ravel()
        accumulate_inner_products(stacked.reshape(count, stacked[0].size), group_scales, products)
    return np.tril(products) + np.tril(products, -1).T
