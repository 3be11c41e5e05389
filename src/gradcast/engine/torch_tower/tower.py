"""A torch module as the tower. Its weights are one flat vector, like DeepFM's, so policies treat both alike."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from gradcast.config import ModelSettings
from gradcast.engine.objective import compute_logit_grad
from gradcast.engine.torch_tower.template import ModuleTemplate, build_template, use_seed
from gradcast.native.hashing import derive_seed
from gradcast.native.simd import allocate_aligned, round_up


class TorchTower:
    """The weights and Adam moments of a torch module.

    Its input is fixed to the first fields that it is given, because an arbitrary module cannot be widened. Fields
    that are added later contribute only through the FM and their linear weights.
    """

    def __init__(self, factory: Any, settings: ModelSettings, field_count: int) -> None:
        self.factory, self.settings, self.field_count = factory, settings, field_count
        self.template = build_template(factory, settings, field_count) if field_count else None
        self.weights = allocate_aligned(3, self.template.parameter_count if self.template else 0)
        if self.template:
            for name, view in self.template.get_views(torch.from_numpy(self.weights[0])).items():
                view.copy_(self.template.tensors[name].detach())

    @property
    def shapes(self) -> dict[str, list[int]]:
        return self.template.shapes if self.template else {}

    def grow_fields(self, field_count: int, seed: int) -> Self:
        return self if self.field_count else type(self)(self.factory, self.settings, field_count)

    def bind_weights(self, flat: Tensor) -> "BoundModule":
        assert self.template
        return BoundModule(self.template, flat, self.field_count, self.settings)


class BoundModule:
    """The module with one model's weights, on any device. `inputs` are rows of concatenated, padded embeddings."""

    def __init__(self, template: ModuleTemplate, flat: Tensor, field_count: int, settings: ModelSettings) -> None:
        self.template, self.flat, self.field_count, self.settings = template, flat, field_count, settings

    @cached_property
    def eval_module(self) -> nn.Module:
        return self.template.bind_weights(self.flat).eval()

    @cached_property
    def train_module(self) -> nn.Module:
        return self.template.bind_weights(self.flat).train()

    def _view_embeddings(self, inputs: Tensor) -> Tensor:
        """Return the unpadded view (row_count, field_count, dim) of `inputs`."""
        shape = self.field_count, round_up(self.settings.dim)
        return inputs[:, : shape[0] * shape[1]].unflatten(1, shape)[..., : self.settings.dim]

    @torch.no_grad()
    def compute_logits(self, inputs: Tensor) -> Tensor:
        return self.eval_module(self._view_embeddings(inputs).contiguous()).reshape(-1)

    @torch.enable_grad()
    def backward(
        self,
        step: int | None,
        tower_grad: Tensor,
        inputs: Tensor,
        fm_logits: Tensor,
        labels: Tensor,
        sample_weights: Tensor,
        input_grad: Tensor,
    ) -> Tensor:
        """Run the forward and backward pass. Write `input_grad` and the flat `tower_grad`; return ∂loss/∂logit.

        The module runs in eval mode if `step` is None, and on a batch of one row, which has no batch statistics.
        """
        is_training = step is not None and len(inputs) > 1
        module = self.train_module if is_training else self.eval_module
        parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        embeddings = self._view_embeddings(inputs).contiguous().detach().requires_grad_()
        is_stateful = is_training and not self.template.is_stateless
        seed = int(derive_seed(self.settings.seed, "dropout", step or 0))
        with use_seed(seed, inputs.device) if is_stateful else nullcontext():
            output = module(embeddings.clone()).reshape(-1)  # a copy, because the module may modify it in place
            logit_grad = compute_logit_grad(torch.sigmoid(fm_logits + output.detach()), labels, sample_weights)
            grads = torch.autograd.grad(output, [embeddings, *parameters.values()], logit_grad, materialize_grads=True)
        self._view_embeddings(input_grad).copy_(grads[0])
        grad_views = self.template.get_views(tower_grad)
        for name, grad in zip(parameters, grads[1:], strict=True):
            grad_views[name].copy_(grad)
        if is_stateful:  # a module may rebind a buffer instead of writing to it
            views = self.template.get_views(self.flat)
            for name, buffer in module.named_buffers():
                if name in views and buffer.data_ptr() != views[name].data_ptr():
                    views[name].copy_(buffer.detach())
        return logit_grad
