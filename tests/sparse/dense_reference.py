"""Random sparse rows, and their dense form to compute expected values from."""

import numpy as np

from gradcast.sparse import BAG_FLAG, EMPTY_BAG, Bags, SparseRows

FIELDS = ("a", "b", "c")
IDS_PER_FIELD = 7
TABLE_SIZE = 1 + len(FIELDS) * IDS_PER_FIELD


def create_random_rows(row_count, seed=0):
    """In half of the rows, the last field is a bag of two weighted ids. One field of the last row is empty."""
    generator = np.random.default_rng(seed)
    first_ids = 1 + IDS_PER_FIELD * np.arange(3)
    feature_ids = (first_ids + generator.integers(0, IDS_PER_FIELD, (row_count, 3))).astype(np.uint32)
    bag_count = row_count // 2
    feature_ids[:bag_count, 2] = BAG_FLAG + 1 + np.arange(bag_count)
    feature_ids[-1, 0] = EMPTY_BAG
    indices = (first_ids[2] + generator.integers(0, IDS_PER_FIELD, 2 * bag_count)).astype(np.uint32)
    bags = Bags.from_sizes(np.full(bag_count, 2), indices, generator.normal(size=2 * bag_count).astype(np.float32))
    labels = (generator.random(row_count) < 0.3).astype(np.float32)
    return SparseRows(feature_ids, labels, generator.uniform(0.5, 2, row_count).astype(np.float32), bags)


def to_dense(rows):
    """Return each id's weight in each field of each row: (row_count, field_count, TABLE_SIZE)."""
    dense = np.zeros((*rows.feature_ids.shape, TABLE_SIZE))
    for (row, field), feature_id in np.ndenumerate(rows.feature_ids):
        if feature_id < BAG_FLAG:
            dense[row, field, feature_id] = 1
        else:
            for entry in range(*rows.bags.offsets[feature_id - BAG_FLAG : feature_id - BAG_FLAG + 2]):
                dense[row, field, rows.bags.indices[entry]] += rows.bags.per_sample_weights[entry]
    return dense
