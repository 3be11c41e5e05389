"""Creates the model for `settings.device`. torch is imported only when needed: it is optional, and slow to import."""

from collections.abc import Callable

from gradcast.config import ModelSettings
from gradcast.engine.cpu.model import CpuModel
from gradcast.engine.model import Model
from gradcast.errors import require_extra
from gradcast.persistence.state_file import StateDict

type ModelFactory = Callable[[ModelSettings], Model]


def create_model(settings: ModelSettings, state: StateDict | None = None) -> Model:
    """Return an untrained model, or one restored from the result of `Model.state`."""
    model = _DEVICE_FACTORIES[settings.device](settings)
    if state:
        model.restore(state)
    return model


def register_device(name: str, factory: ModelFactory) -> None:
    """Make `create_model` call `factory` when `settings.device == name`."""
    _DEVICE_FACTORIES[name] = factory


def create_cpu_model(settings: ModelSettings) -> CpuModel:
    """Return an untrained CPU model, whatever `settings.device` is."""
    if settings.device != "cpu":
        settings = settings.replace(device="cpu")
    if not settings.has_torch_tower:
        return CpuModel(settings)
    with require_extra("torch", f'the model "{settings.model}"'):
        from gradcast.engine.torch_tower.model import TorchTowerModel
    return TorchTowerModel(settings)


def _create_cuda_model(settings: ModelSettings) -> Model:
    with require_extra("torch", "--device cuda"):
        from gradcast.engine.cuda.device import require_gpu

        require_gpu()
        from gradcast.engine.cuda.model import CudaModel
    return CudaModel(create_cpu_model(settings))


_DEVICE_FACTORIES: dict[str, ModelFactory] = {"cpu": create_cpu_model, "cuda": _create_cuda_model}
