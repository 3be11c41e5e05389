from dataclasses import fields

import numpy as np
import polars as pl

import gradcast
from gradcast.features.column import Column
from gradcast.features.imputation import Imputer
from gradcast.features.quantiles import QuantileSketch
from gradcast.features.vectors import VectorScaler


def test_every_attribute_has_a_stored_key():
    values = np.random.default_rng(0).random((200, 3))
    rows = pl.DataFrame({"time": 0, "label": [0, 1] * 100, "price": values[:, 0], "vector": values.tolist()})
    learner = gradcast.Learner(time="time", label="label", model="fm", lr=0.1, threads=1, policy="iu")
    learner.update(rows).update(rows.with_columns(time=1, site=pl.lit("a")))
    state = learner.encoder.schema.state_dict()
    price, vector, _ = state["columns"]
    stored = {Column: price, QuantileSketch: price["sketch"], VectorScaler: vector["scaler"]}
    for state_class, class_state in (stored | {Imputer: state["fields"][-1]["imputer"]}).items():
        assert class_state.keys() == {field.name for field in fields(state_class)}
