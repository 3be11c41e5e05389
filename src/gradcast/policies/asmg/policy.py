"""The ASMG policy: an IU trunk, and a served model that is generated from the trunk's checkpoints."""

import numpy as np
import torch

from gradcast.config import Settings
from gradcast.engine import LogitAdjustment, Model, Parameters, create_model
from gradcast.engine.torch_tower.template import use_single_thread
from gradcast.features import Period
from gradcast.native.hashing import derive_seed
from gradcast.native.types import Float32Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.asmg.gru import BatchedGru
from gradcast.policies.base import Policy
from gradcast.sparse import BIAS_ID, SparseRows, compact_ids, sample_period

GRU_BATCH_SIZE = 1024  # rows per period in one training step of the GRUs


class ModelGeneration(Policy):
    """Serve the output of GRUs that read the last b checkpoints of an IU trunk. The trunk never sees that output.

    The embedding table has one GRU per column; the bias and the tower have one per scalar. The GRUs minimize
    Σ_j λ_j · logloss(the output after checkpoint j, the period that followed checkpoint j), with λ_j ∝ j.
    """

    tuned_as = "iu"

    def __init__(self, settings: Settings, season: int, lags: int) -> None:
        super().__init__(settings, season)
        self.lags = lags
        self.generated_model = create_model(settings)
        self.grus: list[BatchedGru] = []  # [table GRUs, dense GRUs], once a period has rows
        self.target_samples: list[SparseRows] = []  # per checkpoint: a sample of the next period, with new ids masked

    def learn(self, period: Period) -> None:
        if not len(period.rows):
            return
        with use_single_thread():
            self._resize_grus()
            sample = period.mask_new_ids(sample_period(period.rows))
            self.target_samples = [*self.target_samples, sample][-len(self.grus[0].checkpoints) :]
            self._train_grus(period.index)
            self.train(self.model, self.batches(period.index, [period.rows]))
            checkpoint = _split_parameters(self.model.get_parameters())
            outputs = [gru.append_checkpoint(part, self.lags) for gru, part in zip(self.grus, checkpoint, strict=True)]
        self.generated_model.set_parameters(_join_parameters(*outputs))

    def _resize_grus(self) -> None:
        """Match the trunk's shape. A new field changes the tower's shape, which resets the dense GRUs."""
        table, dense = _split_parameters(self.model.get_parameters())
        seed = derive_seed(self.settings.seed, "gru")
        self.grus = self.grus or [BatchedGru.from_checkpoints([part], seed) for part in (table, dense)]
        self.grus[0].pad_scalars(table.shape[1])
        if self.grus[1].checkpoints[0].shape != dense.shape:
            self.grus[1] = BatchedGru.from_checkpoints([dense] * len(self.grus[0].checkpoints), seed)

    def _train_grus(self, period_index: int) -> None:
        """Run one Adam epoch. The engine computes ∂loss/∂output, and autograd propagates it through the GRUs."""
        samples = self.target_samples
        loss_weights = np.arange(1, len(samples) + 1) / sum(range(len(samples) + 1))  # λ
        step_count = -(-sum(map(len, samples)) // (len(samples) * GRU_BATCH_SIZE))
        rng = np.random.Generator(np.random.PCG64(derive_seed(self.settings.seed, "gru batches", period_index)))
        batch_indices = [np.array_split(rng.permutation(len(rows)), step_count) for rows in samples]
        for step in range(step_count):
            batches = [rows.take(indices[step]) for rows, indices in zip(samples, batch_indices, strict=True)]
            ids, batches = compact_ids(batches, self.model.table_size)
            gradient_model = self.model.extract_submodel(ids)
            table_weights, table_outputs = self.grus[0].trace_outputs(ids)
            dense_weights, dense_outputs = self.grus[1].trace_outputs(slice(None))
            loss = torch.zeros(())  # a linear surrogate with the same gradient as the true loss
            for loss_weight, rows, *outputs in zip(loss_weights, batches, table_outputs, dense_outputs, strict=True):
                gradient_model.set_parameters(_join_parameters(*(output.detach().numpy() for output in outputs)))
                gradient = Parameters(*(stacked[0] for stacked in gradient_model.compute_gradients([rows])))
                for output, output_grad in zip(outputs, _split_parameters(gradient), strict=True):
                    loss = loss + loss_weight * (output * torch.tensor(output_grad)).sum()
            for gru, grad in zip(self.grus, torch.autograd.grad(loss, [table_weights, dense_weights]), strict=True):
                gru.apply_adam_step(grad)

    def served(self) -> tuple[Model, LogitAdjustment | None]:
        return self.generated_model, None

    def models(self) -> list[Model]:
        return [self.model, self.generated_model]

    def forget(self, period: Period) -> None:
        super().forget(period)
        self.target_samples = [rows.remove_ids(period.evicted, period.table_size) for rows in self.target_samples]
        for array in (self.grus[0].initial_state, *self.grus[0].checkpoints):
            array[..., period.evicted] = 0

    def state(self) -> StateDict:
        return super().state() | {
            "generated": self.generated_model.state(),
            "grus": [gru.state_dict() for gru in self.grus],
            "following": [rows.state_dict() for rows in self.target_samples],
        }

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.generated_model.restore(state["generated"])
        self.grus = [BatchedGru.from_state_dict(gru_state) for gru_state in state["grus"]]
        self.target_samples = [SparseRows.from_state_dict(rows_state) for rows_state in state["following"]]


def _split_parameters(parameters: Parameters) -> tuple[Float32Array, Float32Array]:
    """Return the table, (1 + dim, table_size), with its bias zeroed, and the bias and the tower, (scalar_count, 1)."""
    table = np.vstack([parameters.linear_weights, parameters.embeddings.T])
    table[0, BIAS_ID] = 0
    return table, np.append(parameters.linear_weights[BIAS_ID], parameters.tower)[:, None]


def _join_parameters(table: Float32Array, dense: Float32Array) -> Parameters:
    """Invert `_split_parameters`."""
    linear_weights = table[0].copy()
    linear_weights[BIAS_ID] = dense[0, 0]
    return Parameters(table[1:].T, linear_weights, dense[1:, 0])
