"""Export a piecewise-constant function as a binary search in the graph.

The breakpoints are found by evaluating the training code's own function, so the graph cannot disagree with it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.native.types import Int64Array


def find_breakpoints(function: Callable[[Int64Array], NDArray[Any]], grid: Int64Array) -> Int64Array:
    """Return `grid[0]` and every integer at which `function` changes value, found by bisection.

    Between two adjacent grid points, `function` must not return to an earlier value.
    """
    breakpoints = [grid[:1]]
    low, high = grid[:-1], grid[1:]
    while len(low):
        differs = function(low) != function(high)
        breakpoints.append(high[differs & (high - low == 1)])
        low, high = (bound[differs & (high - low > 1)] for bound in (low, high))
        middle = (low + high) // 2
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    return np.sort(np.concatenate(breakpoints))


def add_step_function(graph: OnnxGraphBuilder, x: Tensor, breakpoints: NDArray[Any], values: NDArray[Any]) -> Tensor:
    """Return the value at the last breakpoint that is <= `x`, or `values[0]` if there is none."""
    level_count = len(breakpoints).bit_length()
    padding = (0, 2**level_count - len(breakpoints))
    table = graph.add_constant(np.pad(breakpoints, padding, "edge"))
    index = graph.add_constant(0)
    for level in reversed(range(level_count)):
        candidate = graph.add_op("Add", index, 2**level)
        is_reached = graph.add_op("GreaterOrEqual", x, graph.add_op("Gather", table, candidate))
        index = graph.add_op("Where", is_reached, candidate, index)
    return graph.add_op("Gather", np.pad(values, padding, "edge"), index)
