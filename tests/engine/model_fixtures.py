"""Random rows, and functions that give several models the same ids and the same training steps."""

import numpy as np

from gradcast.config import LearningRates
from gradcast.sparse import BAG_FLAG, EMPTY_BAG, Bags, SparseRows, schedule_epoch

FIELDS = ("a", "b", "c")
IDS_PER_FIELD = 12
RATES = LearningRates(factors=0.05, weights=0.1, bias=0.2, tower=0.01, fields={"b": 0.3})


def create_rows(row_count, bags=False, field_count=3, seed=0):
    """Return rows with a tenth of their fields empty. With `bags`, field 1 of every other row is a weighted bag."""
    generator = np.random.default_rng(seed)
    first_ids = 1 + IDS_PER_FIELD * np.arange(field_count)
    feature_ids = (first_ids + generator.integers(IDS_PER_FIELD, size=(row_count, field_count))).astype(np.uint32)
    feature_ids[generator.random(feature_ids.shape) < 0.1] = EMPTY_BAG
    labels = generator.integers(2, size=row_count).astype(np.float32)
    sample_weights = generator.uniform(0.5, 2, row_count).astype(np.float32)
    if not bags:
        return SparseRows(feature_ids, labels, sample_weights)
    sizes = generator.integers(4, size=len(feature_ids[::2]))
    feature_ids[::2, 1] = BAG_FLAG + 1 + np.arange(len(sizes))
    indices = (first_ids[1] + generator.integers(IDS_PER_FIELD, size=sizes.sum())).astype(np.uint32)
    per_sample_weights = generator.uniform(-1, 2, sizes.sum()).astype(np.float32)
    return SparseRows(feature_ids, labels, sample_weights, Bags.from_sizes(sizes, indices, per_sample_weights))


def admit_fields(model, fields):
    table_size = 1 + IDS_PER_FIELD * len(fields)
    ids = np.arange(model.table_size, table_size, dtype=np.uint32)
    model.admit_ids(fields, table_size, ids, ids.astype(np.uint64))
    return model


def train_models(models, rows, batch_size=40):
    for model in models:
        model.train(schedule_epoch([rows], [1], batch_size, np.uint64(3)))
