"""A custom tower: fields attend to each other, as in AutoInt (Song et al. 2019).

gradcast backtest clicks.parquet --time date --label click --model examples/tower.py:FieldAttention
"""

import torch
from torch import nn


class FieldAttention(nn.Module):
    def __init__(self, fields: int, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(dim, 3 * dim)
        self.logit = nn.Linear(fields * dim, 1)

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:  # (batch, fields, dim) → (batch, 1)
        queries, keys, values = self.project(embeddings).chunk(3, dim=2)
        attended = (queries @ keys.transpose(1, 2)).softmax(2) @ values
        return self.logit((embeddings + attended).relu().flatten(1))
