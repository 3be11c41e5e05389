from torch import nn


class BatchNormTower(nn.Sequential):
    """Its statistics depend on the whole batch, so a batch cannot be split over ranks."""

    def __init__(self, fields, dim):
        super().__init__(nn.Flatten(), nn.BatchNorm1d(fields * dim), nn.Dropout(0.1), nn.Linear(fields * dim, 1))
