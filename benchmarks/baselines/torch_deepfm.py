"""DeepFM in torch, three ways, and its tower alone."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

from benchmarks.timing import Measurement, measure_seconds

LEARNING_RATE = 0.03


def build_mlp(in_features, hidden):
    layers = [part for pair in pairwise((in_features, *hidden)) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 1))


def compute_deepfm_logits(embeddings, linear_weights, mlp):
    pairs = 0.5 * (embeddings.sum(1).square() - embeddings.square().sum(1)).sum(1)
    return linear_weights.sum(1) + pairs + mlp(embeddings.flatten(1))[:, 0]


def build_sparse_adam(table_size, field_count, dim, hidden):
    table, mlp = nn.Embedding(table_size, dim + 1, sparse=True), build_mlp(field_count * dim, hidden)
    nn.init.normal_(table.weight, std=0.01)

    def compute_logits(ids):
        rows = table(ids)
        return compute_deepfm_logits(rows[..., 1:], rows[..., 0], mlp)

    return compute_logits, [torch.optim.SparseAdam(table.parameters()), torch.optim.Adam(mlp.parameters(), fused=True)]


def build_fbgemm(table_size, field_count, dim, hidden):
    """One table, stepped by Adagrad inside the backward pass. Its rows must be a multiple of 4 wide."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    specs = [(table_size, dim + 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)]
    options = {"optimizer": ops.OptimType.EXACT_ADAGRAD, "learning_rate": LEARNING_RATE, "eps": 1e-3}
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(specs, feature_table_map=[0] * field_count, **options)
    table.init_embedding_weights_uniform(-0.017, 0.017)
    mlp = build_mlp(field_count * dim, hidden)

    def compute_logits(ids):
        rows = table(ids.T.reshape(-1), torch.arange(ids.numel() + 1)).view(len(ids), field_count, -1)
        return compute_deepfm_logits(rows[..., :dim], rows[..., dim], mlp)

    return compute_logits, [torch.optim.Adam(mlp.parameters(), fused=True)]


def build_rechub(sizes, dim, hidden):
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DeepFM

    features = [SparseFeature(str(field), int(size), dim) for field, size in enumerate(sizes)]
    network = DeepFM(features, features, {"dims": list(hidden)})

    def compute_logits(ids):
        return network({str(field): column for field, column in enumerate(ids.T)}).logit(1e-6)

    return compute_logits, [torch.optim.Adam(network.parameters(), fused=True)]


def build_tower_only(table_size, field_count, dim, hidden):
    """The tower on embeddings that cost nothing to look up or to update."""
    mlp, embeddings = build_mlp(field_count * dim, hidden), torch.randn(1 << 14, field_count * dim) * 0.1

    def compute_logits(ids):
        return mlp(embeddings[: len(ids)].detach().requires_grad_())[:, 0]

    return compute_logits, [torch.optim.Adam(mlp.parameters(), fused=True)]


def measure_training(name, workload, dim, hidden, batch_size, thread_count) -> Measurement:
    """Time one epoch, without building the model."""
    torch.set_num_threads(thread_count)
    torch.manual_seed(0)
    ids = workload.get_feature_ids().astype(np.int64)
    if name == "rechub":  # one table for each field
        ids = np.column_stack([np.unique(column, return_inverse=True)[1] for column in ids.T])
        compute_logits, optimizers = build_rechub(ids.max(axis=0) + 1, dim, hidden)
    else:
        build = {"sparse_adam": build_sparse_adam, "fbgemm": build_fbgemm, "tower_only": build_tower_only}[name]
        compute_logits, optimizers = build(int(ids.max()) + 1, ids.shape[1], dim, hidden)
    rows, labels = torch.from_numpy(ids), torch.tensor(workload.labels, dtype=torch.float32)

    def train_epoch():
        for batch, y in zip(
            *(tensor[: workload.row_count].split(batch_size) for tensor in (rows, labels)), strict=True
        ):
            nn.functional.binary_cross_entropy_with_logits(compute_logits(batch), y, reduction="sum").backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    seconds = measure_seconds(train_epoch)
    if name == "tower_only":
        return Measurement(seconds)
    with torch.no_grad():
        return Measurement(
            seconds,
            workload.compute_test_logloss(
                torch.cat([compute_logits(part) for part in rows[workload.row_count :].split(1024)]).sigmoid()
            ),
        )
