"""Encode raw columns as feature ids, using only periods that have already been seen.

`encoder` turns a `logs.RawPeriod` into a `Period`, on which a policy trains the engine, and `lookup` encodes rows to
score. Each column passes through:

    schema          whether the model uses the column, of which kind, and as which fields
    cells           cells → 64-bit tokens, using tokenizer, quantiles or vectors
    vocabulary      token → id, which is a row index of the embedding table
    imputation      an optional column's missing value → its usual ids
    id_matrix       ids of all fields → SparseRows, the input of the kernels
"""

from gradcast.features.column import is_bin_field
from gradcast.features.encoder import FeatureEncoder, FeatureEncoderState
from gradcast.features.period import Period, PeriodState

__all__ = ["FeatureEncoder", "FeatureEncoderState", "Period", "PeriodState", "is_bin_field"]
