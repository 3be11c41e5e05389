"""Sparse rows, batch schedules and reductions, compared with dense NumPy arrays."""

import numpy as np
import pytest

from gradcast.sparse import SparseRows, gather_by_id, scatter_add_by_id, schedule_epoch, select_evenly_spaced
from tests.sparse.dense_reference import TABLE_SIZE, create_random_rows, to_dense


def test_epoch_takes_each_row_once_with_the_weight_of_its_period():
    periods = [create_random_rows(10), create_random_rows(2).take(np.zeros(0, int)), create_random_rows(30, seed=1)]
    batches = schedule_epoch(periods, [0.3, 0.5, 0.2], 4, np.uint64(0))
    assert sorted(batches.order) == list(range(40))
    assert np.diff(batches.offsets).tolist() == [8] * 5
    assert [(batch < 10).sum() for batch in np.split(batches.order, 5)] == [2] * 5
    first, last = periods[0].sample_weights, periods[2].sample_weights
    expected = np.concatenate([0.6 * first / first.sum(), 0.4 * last / last.sum()]) * (first.sum() + last.sum())
    np.testing.assert_allclose(batches.rows.sample_weights, expected, rtol=1e-6)
    np.testing.assert_array_equal(to_dense(batches.rows), np.concatenate([to_dense(rows) for rows in periods]))


def test_take_and_remove_ids_preserve_bags():
    rows = create_random_rows(20)
    indices = np.array([19, 3, 3, 0, 12])
    np.testing.assert_array_equal(to_dense(rows.take(indices)), to_dense(rows)[indices])
    removed_ids = np.array([2, 16, 17], np.uint32)
    expected = to_dense(rows)
    expected[:, :, removed_ids] = 0
    np.testing.assert_array_equal(to_dense(rows.remove_ids(removed_ids, TABLE_SIZE)), expected)


@pytest.mark.parametrize(("count", "max_count", "expected"), [(10, 4, [0, 2, 5, 7]), (3, 8, [0, 1, 2]), (0, 8, [])])
def test_select_evenly_spaced(count, max_count, expected):
    assert select_evenly_spaced(count, max_count).tolist() == expected


def test_scatter_add_and_gather_match_dense_products():
    rows = create_random_rows(200)
    generator = np.random.default_rng(0)
    row_values = generator.normal(size=(4, 200)).astype(np.float32)
    sums = scatter_add_by_id(rows, TABLE_SIZE, tuple(row_values), 1)
    np.testing.assert_allclose(sums, (row_values @ to_dense(rows).sum(1)).T, atol=1e-4)
    table = generator.normal(size=(TABLE_SIZE, 48)).astype(np.float32)
    output = np.empty((200, 144), np.float32)
    gather_by_id(rows, table, output)
    np.testing.assert_allclose(output, (to_dense(rows) @ table).reshape(200, -1), atol=1e-5)


def test_dense_features_follow_their_rows_and_are_padded_with_nan():
    ones = np.ones(2, np.float32)
    earlier = SparseRows(np.ones((2, 1), np.uint32), ones, ones)
    later = SparseRows(earlier.feature_ids, ones, ones, dense_features=np.array([[1], [2]], np.float32))
    rows = SparseRows.from_state_dict(SparseRows.concatenate([earlier, later]).take(np.array([3, 0])).state_dict())
    np.testing.assert_array_equal(rows.dense_features, [[2], [np.nan]])
    assert SparseRows.from_state_dict(earlier.state_dict()).dense_features.shape == (2, 0)
