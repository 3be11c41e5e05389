import polars as pl

import gradcast
from gradcast.features import FeatureEncoder
from gradcast.logs import Log
from gradcast.training.dataset import encode_log


def test_ids_in_multi_valued_cells_count_towards_the_spill_threshold(monkeypatch):
    monkeypatch.setattr("gradcast.training.dataset.MAX_IN_MEMORY_IDS", 1000)
    tags = pl.lit("|".join(f"tag{index}" for index in range(30)))
    table = gradcast.simulate(periods=2, rows=50).select("time", "label", tags=tags)
    with Log(table, gradcast.Settings(time="time", label="label", multi="tags")) as log:
        dataset = encode_log(log, FeatureEncoder(log.settings))
    assert dataset.id_counts == [50 * 31, 50 * 31]
    assert not dataset.is_in_memory
