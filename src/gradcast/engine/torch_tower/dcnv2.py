"""The DCN V2 tower."""

from itertools import pairwise

import torch
from torch import nn

CROSS_LAYER_COUNT = 2


class DCNv2(nn.Module):
    """A cross network, x_{l+1} = x₀ ⊙ (W_l x_l + b_l) + x_l, and an MLP stacked on it (Wang et al. 2021)."""

    def __init__(self, fields: int, dim: int, hidden: tuple[int, ...], dropout: float) -> None:
        super().__init__()
        self.cross = nn.ModuleList(nn.Linear(fields * dim, fields * dim) for _ in range(CROSS_LAYER_COUNT))
        self.deep = nn.Sequential()
        for in_features, out_features in pairwise((fields * dim, *hidden)):
            self.deep.extend([nn.Linear(in_features, out_features), nn.ReLU(), nn.Dropout(dropout)])
        self.deep.append(nn.Linear(hidden[-1], 1))

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:  # (batch, fields, dim) → (batch, 1)
        x = x0 = embeddings.flatten(1)
        for layer in self.cross:
            x = x0 * layer(x) + x
        return self.deep(x)
