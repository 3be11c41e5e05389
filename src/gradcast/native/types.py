"""Type aliases for NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
IndexArray = NDArray[np.uint32]  # feature ids, or row indices
UInt64Array = NDArray[np.uint64]  # hashes
BoolArray = NDArray[np.bool_]
