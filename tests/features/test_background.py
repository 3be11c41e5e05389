import numpy as np
import polars as pl

import gradcast
from gradcast.features.background import BACKGROUND_ROW_COUNT
from gradcast.sparse.rows import find_referenced_ids

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "threads": 1, "policy": "iu"}


def test_sample_is_bounded_and_independent_of_row_order():
    log = gradcast.simulate(periods=4, rows=400)
    encoders = (gradcast.Learner(**OPTIONS).update(rows).encoder for rows in (log, log.reverse()))
    first, second = (encoder.vocabulary.get_keys(encoder.background.rows.feature_ids) for encoder in encoders)
    assert len(first) == BACKGROUND_ROW_COUNT
    np.testing.assert_array_equal(first, second)


def test_sample_follows_the_weights():
    log = gradcast.simulate(periods=1, rows=2000).with_columns(kind=pl.col("label").shuffle(0).cast(pl.String))
    log = log.with_columns(weight=(pl.col("kind") == "1").cast(pl.Float32))
    encoder = gradcast.Learner(weight="weight", **OPTIONS).update(log).encoder
    assert len(set(encoder.background.rows.feature_ids[:, encoder.columns.index("kind")])) == 1


def test_evicted_ids_become_out_of_vocabulary():
    learner = gradcast.Learner(max_age=1, **OPTIONS)
    for period in range(5):
        names = [f"{period}-{index % 7}" for index in range(100)]
        rows = {"time": period, "label": [0, 1] * 50, "user": names, "tags": [[name, "shared"] for name in names]}
        encoder = learner.update(pl.DataFrame(rows)).encoder
        ids = find_referenced_ids([encoder.background.rows], encoder.vocabulary.table_size)
        assert not np.isin(ids, encoder.vocabulary.free_indices).any()
    assert {field.oov_index for field in encoder.fields} <= set(ids)
