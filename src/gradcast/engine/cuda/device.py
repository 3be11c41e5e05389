"""The torch device of the GPU engine, and copies to and from it."""

import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradcast.errors import InputError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
device_module: Any = torch.get_device_module(DEVICE)  # streams and events; those of torch.cpu are no-ops
# Given to every kernel. Triton 3.9 warns that its default for fused multiply-adds will change.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


def require_gpu() -> None:
    if not (INTERPRETED or torch.cuda.is_available()) or not find_spec("triton"):
        raise InputError(
            "--device cuda needs an NVIDIA GPU, a CUDA build of torch and Triton, and one of them is missing "
            f"(torch {torch.__version__}); use --device cpu, which reads and writes the same models"
        )


def allocate_zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def copy_to_device(array: NDArray[Any]) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(array), device=DEVICE)


def copy_to_host(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
