"""A tower's initial torch module: built from the seed, validated on a few rows, and laid out in one flat vector."""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from gradcast import plugins
from gradcast.config.model import BUILTIN_TORCH_TOWERS, ModelSettings
from gradcast.engine.mlp_layout import LAYER_PADDING
from gradcast.errors import InputError
from gradcast.native.hashing import derive_seed
from gradcast.native.simd import round_up

_TEST_ROW_COUNT = 5
_GENERATOR_LOCK = threading.RLock()


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Disable torch's threads: they would compete with the engine's, and their count changes the summation order."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generator, from which modules draw, and restore its state on exit."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    with _GENERATOR_LOCK:
        previous_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(previous_state)


class ModuleTemplate:
    """An initialized module and its flat layout. It is immutable, and shared by all models with the same settings."""

    def __init__(self, module: nn.Module, is_stateless: bool) -> None:
        self.module = module
        self.is_stateless = (
            is_stateless  # training draws no random numbers and updates no buffers: a batch can be split
        )
        # Buffers, such as BatchNorm's running means, are laid out and saved with the weights, but get no gradient.
        named_tensors = (*module.named_parameters(), *module.named_buffers())
        self.tensors = {name: tensor for name, tensor in named_tensors if tensor.is_floating_point()}
        self.shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        padded_sizes = (round_up(tensor.numel(), LAYER_PADDING) for tensor in self.tensors.values())
        self.parameter_count = max(LAYER_PADDING, sum(padded_sizes))

    def get_views(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each tensor's view of `flat`, by name."""
        views, offset = {}, 0
        for name, tensor in self.tensors.items():
            # With `.data`, autograd does not treat a write to one view as a write to all of them.
            views[name] = flat[offset : offset + tensor.numel()].view(tensor.shape).data
            offset += round_up(tensor.numel(), LAYER_PADDING)
        return views

    def bind_weights(self, flat: torch.Tensor) -> nn.Module:
        """Return a copy of the module whose weights are views of `flat`."""
        replacements = {
            id(tensor): nn.Parameter(view, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else view
            for tensor, view in zip(self.tensors.values(), self.get_views(flat).values(), strict=True)
        }
        return copy.deepcopy(self.module, replacements).to(flat.device)


def load_tower_factory(settings: ModelSettings) -> Any:
    """Return the class or function that `settings.model` names."""
    return plugins.load_object(BUILTIN_TORCH_TOWERS.get(settings.model, settings.model))


def build_template(factory: Any, settings: ModelSettings, field_count: int) -> ModuleTemplate:
    try:
        return _build_cached(factory, field_count, settings.dim, settings.hidden, settings.dropout, settings.seed)
    except Exception as error:  # user code may raise anything
        raise InputError(
            f'the model "{settings.model}" failed with {field_count} fields of dim {settings.dim}: '
            f"{type(error).__name__}: {error}; expected Name(fields, dim) to return a torch module that maps "
            "(batch, fields, dim) to one logit per row"
        ) from error


@lru_cache(maxsize=8)
def _build_cached(
    factory: Any, field_count: int, dim: int, hidden: tuple[int, ...], dropout: float, seed: int
) -> ModuleTemplate:
    accepted = inspect.signature(factory).parameters
    options = {name: value for name, value in {"hidden": hidden, "dropout": dropout}.items() if name in accepted}
    with use_seed(int(derive_seed(seed, "tower")), torch.device("cpu")), torch.no_grad():
        module = factory(field_count, dim, **options)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it returned a {type(module).__name__}")
        embeddings = torch.randn(_TEST_ROW_COUNT, field_count, dim)
        shape = tuple(module.float().eval()(embeddings).shape)  # this call also initializes lazy layers
        if shape not in ((_TEST_ROW_COUNT,), (_TEST_ROW_COUNT, 1)):
            raise ValueError(f"its output for {_TEST_ROW_COUNT} rows has the shape {shape}")
        training_module, rng_state = copy.deepcopy(module).train(), torch.get_rng_state()
        training_module(embeddings)
        has_constant_buffers = all(map(torch.equal, training_module.buffers(), module.buffers()))
        return ModuleTemplate(module, has_constant_buffers and torch.equal(rng_state, torch.get_rng_state()))
