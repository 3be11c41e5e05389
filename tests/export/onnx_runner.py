"""Run an exported model on a table with ONNX Runtime."""

import numpy as np
import onnxruntime
import polars as pl


def run_onnx(model, rows):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)
    if isinstance(rows, pl.DataFrame):
        rows = {spec.name: _convert_column(rows[spec.name], spec.type) for spec in session.get_inputs()}
    return session.run(["p"], rows)[0]


def _convert_column(values, onnx_type):
    if onnx_type == "tensor(string)":
        return values.cast(pl.String).fill_null("").to_numpy()
    if isinstance(values.dtype, pl.List | pl.Array):
        dimension = len(values.drop_nulls()[0])
        return np.array([cell or [np.nan] * dimension for cell in values.to_list()], np.float32)
    if onnx_type == "tensor(double)":
        return values.cast(pl.Float64).to_numpy()
    if onnx_type == "tensor(float)":
        return values.cast(pl.Float32).to_numpy()
    return np.array(values.dt.epoch("s") if values.dtype.is_temporal() else values, np.int64)
