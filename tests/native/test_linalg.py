"""The linear algebra kernels, compared with NumPy."""

import numpy as np
import pytest

from gradcast.native import kernel_no_alloc
from gradcast.native.linalg import compute_gram_matrix, multiply_sparse_matrix, solve_positive_definite


@kernel_no_alloc
def run_sparse_product(out, left, right, shape):
    multiply_sparse_matrix(out, shape[1] + 16, left, shape[2] + 64, right, shape[1], shape)


@pytest.mark.parametrize("shape", [(1, 16, 1), (5, 80, 64), (7, 176, 130), (1500, 96, 65)], ids=str)
def test_sparse_product_matches_numpy_and_ignores_the_padding(shape):
    row_count, column_count, depth = shape
    generator = np.random.default_rng(0)
    left = np.full((row_count, depth + 64), np.nan, np.float32)
    left[:, :depth] = np.maximum(generator.normal(size=(row_count, depth)), 0)
    right = generator.normal(size=(depth, column_count)).astype(np.float32)
    out = np.full((row_count, column_count + 16), 7, np.float32)
    run_sparse_product(out.ravel(), left.ravel(), right.ravel(), shape)
    np.testing.assert_allclose(out[:, :column_count], left[:, :depth] @ right, atol=1e-4)
    assert (out[:, column_count:] == 7).all()


def test_gram_matrix_and_cholesky_solver_match_numpy():
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(200, 144)).astype(np.float32)
    gram = compute_gram_matrix(matrix, 2)
    np.testing.assert_allclose(gram, matrix.T @ matrix, atol=1e-2)
    rhs = generator.normal(size=144)
    expected = np.linalg.solve(gram + 3 * np.eye(144), rhs)
    np.testing.assert_allclose(solve_positive_definite(gram, np.full(144, 3.0), rhs), expected, atol=1e-9)
