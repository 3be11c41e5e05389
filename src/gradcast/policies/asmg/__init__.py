"""Adaptive sequential model generation (ASMG; Peng et al. 2021): GRUs generate the served model from checkpoints."""

from gradcast.errors import require_extra

with require_extra("torch", "the policy `asmg`"):
    import torch  # noqa: F401
