"""A batch of small GRUs. Each reads the history of a group of model parameters, one scalar at a time.

    r, z = σ(W x + U h + c)        n = tanh(W' x + r ∘ U' h)        h ← z ∘ h + (1 − z) ∘ n        output = x + o · h

`o` starts at zero, so an untrained GRU returns the newest checkpoint. Only the gates have a bias, so a scalar
that has always been zero (an evicted id, the tower's padding) stays zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from gradcast.engine.cpu.optimizers import BETA1, BETA2, EPSILON
from gradcast.native.types import Float32Array, IndexArray
from gradcast.persistence.state_file import StateDict

HIDDEN_DIM = 4
LEARNING_RATE = 0.01
_WEIGHT_SIZES = (3 * HIDDEN_DIM, 3 * HIDDEN_DIM * HIDDEN_DIM, 2 * HIDDEN_DIM, HIDDEN_DIM)  # W, U, c, o
_CHUNK_SIZE = 1 << 14  # scalars per forward pass, so that the intermediate tensors fit in the CPU cache


@dataclass
class BatchedGru:
    """GRU g reads the scalars `checkpoint[g, :]` of each checkpoint."""

    weights: Float32Array  # (3, weights per GRU, gru_count): the values, then Adam's first and second moments
    step_count: int
    initial_state: Float32Array  # (HIDDEN_DIM, gru_count, scalar_count): the hidden state before the oldest checkpoint
    checkpoints: list[Float32Array]  # each (gru_count, scalar_count), oldest first

    @classmethod
    def from_checkpoints(cls, checkpoints: list[Float32Array], seed: np.uint64) -> Self:
        """Create untrained GRUs. W, U and c are initialized as in `torch.nn.GRU`, identically in every GRU."""
        weights = np.zeros((3, sum(_WEIGHT_SIZES), len(checkpoints[0])), np.float32)
        rng = np.random.Generator(np.random.PCG64(seed))
        weights[0, :-HIDDEN_DIM] = rng.uniform(-(HIDDEN_DIM**-0.5), HIDDEN_DIM**-0.5, (sum(_WEIGHT_SIZES[:-1]), 1))
        return cls(weights, 0, np.zeros((HIDDEN_DIM, *checkpoints[0].shape), np.float32), checkpoints)

    def trace_outputs(self, scalar_indices: IndexArray | slice) -> tuple[Tensor, list[Tensor]]:
        """Return the weights as an autograd leaf, and the output for `scalar_indices` after each checkpoint."""
        weights = torch.tensor(self.weights[0], requires_grad=True)
        return weights, [output for _, output in self._unroll_checkpoints(weights, scalar_indices)]

    def _unroll_checkpoints(self, weights: Tensor, indices: IndexArray | slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the hidden state and the output for the scalars at `indices` after each checkpoint."""
        arrays = (self.initial_state, *self.checkpoints)
        state, *inputs = (torch.tensor(array[..., indices]).contiguous() for array in arrays)
        w, u, c, o = weights[:, :, None].split(_WEIGHT_SIZES)
        w_gates, w_new = w.split(2 * HIDDEN_DIM)
        u_rows = [row.split(2 * HIDDEN_DIM) for row in u.reshape(HIDDEN_DIM, 3 * HIDDEN_DIM, -1, 1).unbind()]
        for x in inputs:
            gates, recurrent_input = torch.addcmul(c, w_gates, x), torch.zeros(())
            for unit, (u_gates, u_new) in zip(state.unbind(), u_rows, strict=True):
                gates, recurrent_input = gates.addcmul(u_gates, unit), recurrent_input.addcmul(u_new, unit)
            reset_gate, update_gate = gates.sigmoid().chunk(2)
            state = torch.lerp(torch.addcmul(w_new * x, reset_gate, recurrent_input).tanh(), state, update_gate)
            yield state, x + (o * state).sum(0)

    def apply_adam_step(self, gradient: Tensor) -> None:
        values, first_moments, second_moments = torch.from_numpy(self.weights)
        adam(
            [values], [gradient], [first_moments], [second_moments], [], [torch.tensor(float(self.step_count))],
            lr=LEARNING_RATE, beta1=BETA1, beta2=BETA2, eps=EPSILON, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip
        self.step_count += 1

    def append_checkpoint(self, checkpoint: Float32Array, max_count: int) -> Float32Array:
        """Return the output after `checkpoint`. Beyond `max_count` checkpoints, fold the oldest into the state."""
        self.checkpoints.append(checkpoint)
        drops_oldest = len(self.checkpoints) > max_count
        weights = torch.tensor(self.weights[0])
        generated = np.empty_like(checkpoint)
        chunk_width = max(1, _CHUNK_SIZE // len(checkpoint))
        for start in range(0, checkpoint.shape[1], chunk_width):
            chunk = slice(start, start + chunk_width)
            states, outputs = zip(*self._unroll_checkpoints(weights, chunk), strict=True)
            generated[:, chunk] = outputs[-1].numpy()
            if drops_oldest:
                self.initial_state[..., chunk] = states[0].numpy()
        del self.checkpoints[: int(drops_oldest)]
        return generated

    def pad_scalars(self, scalar_count: int) -> None:
        """Grow to `scalar_count` scalars per GRU. The history of a new scalar is zero."""
        if padding := scalar_count - self.initial_state.shape[-1]:
            self.initial_state = np.pad(self.initial_state, ((0, 0), (0, 0), (0, padding)))
            self.checkpoints = [np.pad(checkpoint, ((0, 0), (0, padding))) for checkpoint in self.checkpoints]

    def state_dict(self) -> StateDict:
        arrays = {"carried": self.initial_state, "checkpoints": self.checkpoints}
        return {"weights": self.weights, "steps": self.step_count, **arrays}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(state["weights"], state["steps"], state["carried"], state["checkpoints"])
