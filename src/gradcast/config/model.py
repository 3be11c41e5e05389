"""Settings of the feature encoder, the model with its optimizer, and the retraining policy."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from gradcast.config.base import AsList, BaseSettings, Column, Columns, CommaSeparated
from gradcast.plugins import is_import_path, to_import_path

MAX_LAGS = 400
BUILTIN_TORCH_TOWERS = {"dcnv2": "gradcast.engine.torch_tower.dcnv2:DCNv2"}
_NATIVE_MODELS = ("fm", "deepfm")  # implemented by gradcast's own kernels
ImportPathOrName = Annotated[str, BeforeValidator(to_import_path)]  # a class is converted to its import path


class FeatureSettings(BaseSettings):
    id: Columns = Field((), description="Categorical column: each distinct value gets an embedding.")
    quantity: Columns = Field((), description="Numeric column, encoded as quantile bins.")
    multi: Columns = Field((), description="Multi-valued column, with values separated by | , ; ^ or spaces.")
    keep: Columns = Field((), description="Column to use even if it is unique per row or shows target leakage.")
    min_count: int = Field(1, ge=1, description="An id is out of vocabulary until it has occurred this many times.")
    max_ids: int = Field(4_000_000, ge=100, le=2**30, description="Vocabulary limit; the stalest ids are evicted.")
    max_age: int | None = Field(None, ge=1, description="Evict an id that has not occurred for this many periods.")


class LearningRates(BaseSettings):
    """The learning rate of each parameter group. The names are the keys of `rates` in TOML and in stored settings."""

    factors: PositiveFloat = 0.03  # embeddings
    weights: PositiveFloat = 0.1  # linear weights of the fields that are not in `fields`
    bias: PositiveFloat = 0.1
    tower: PositiveFloat = 1e-3
    fields: dict[Column, PositiveFloat] = Field(default_factory=dict)  # linear weights, by field name

    def get_field_rate(self, field_name: str) -> float:
        """Return the learning rate of one field's linear weights."""
        return self.fields.get(field_name, self.weights)


def _validate_model(name: str) -> str:
    builtin_names = (*_NATIVE_MODELS, *BUILTIN_TORCH_TOWERS)
    if name not in builtin_names and not is_import_path(name):
        raise ValueError(f"expected {', '.join(builtin_names)}, or your own as file.py:Name")
    return name


class ModelSettings(FeatureSettings):
    """What the engine needs. It includes the feature settings, because `max_ids` bounds the embedding tables."""

    model: Annotated[ImportPathOrName, AfterValidator(_validate_model)] = Field(
        "deepfm", description="Click model: fm, deepfm, dcnv2, or a custom tower as file.py:Name."
    )
    dim: int = Field(8, ge=1, le=256, description="Embedding dimension.")
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], CommaSeparated] = Field(
        (64, 64), min_length=1, description="Sizes of the tower's hidden layers."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout probability in the tower.")
    optimizer: Literal["adagrad", "adam"] = Field("adagrad", description="Optimizer of the embedding tables.")
    lr: PositiveFloat | None = Field(None, description="Learning rate of the embedding tables; disables tuning.")
    rates: LearningRates | None = Field(None, description="Tuned learning rates, as a backtest writes them.")
    batch_size: int = Field(256, ge=1, le=2**20, description="Rows per optimizer step.")
    seed: int = Field(0, ge=0, lt=2**31, description="Random seed. The same seed gives the same model.")
    threads: int | None = Field(None, ge=1, description="CPU threads; all cores by default. Changes no result.")
    device: Literal["cpu", "cuda"] = Field("cpu", description="Device to train and score on.")
    trust: Annotated[tuple[ImportPathOrName, ...], AsList] = Field(
        (), description="Custom tower or policy, as file.py:Name, that a config or a model directory may import."
    )

    @property
    def has_torch_tower(self) -> bool:
        return self.model not in _NATIVE_MODELS

    @property
    def is_tuned(self) -> bool:
        """Whether the learning rates are fixed, by tuning or by the user."""
        return self.rates is not None or self.lr is not None

    def get_initial_rates(self) -> LearningRates:
        """Return the fixed learning rates if `is_tuned`, and otherwise the starting point of tuning."""
        if self.rates:
            return self.rates
        if self.optimizer == "adam":
            return LearningRates(factors=self.lr or 1e-3, weights=self.lr or 1e-3, bias=self.lr or 1e-3)
        return LearningRates(factors=self.lr, weights=self.lr) if self.lr else LearningRates()


class PolicySettings(BaseSettings):
    policy: ImportPathOrName = Field("lookahead", description="Retraining policy: boosted, lookahead, iu, bu-3, etc.")
    warmup: int | None = Field(
        None, ge=1, description="Periods used for training and tuning, but not scored. A third by default."
    )
    label_delay: int = Field(0, ge=0, le=60, description="Periods that pass before a period's labels are known.")
    lag_weights: Annotated[tuple[NonNegativeFloat, ...], CommaSeparated] = Field(
        (), max_length=MAX_LAGS, description="For the policy `fixed`: each past period's weight, from lag 1."
    )
    smooth: int = Field(1, ge=1, le=MAX_LAGS, description="Window size w of the smoothed loss.")
    start: Literal["unseen", "latest"] = Field(
        "unseen", description="Start training from the checkpoint before the window, or from the latest model."
    )
    delta: PositiveFloat | None = Field(
        None, description="Instead of one epoch, take full-batch steps until the gradient norm is below this."
    )
    max_steps: int = Field(1000, ge=1, description="Maximum full-batch steps per period, with --delta.")
    replay_share: float | None = Field(
        None, gt=0, le=1, description="Fraction of its reservoir that SPMF replays. Tuned by default."
    )
    softmax: bool = Field(True, description="Constrain FGD's lag weights to be positive and sum to 1.")
    generator_at: Literal["trajectory", "random"] = Field(
        "trajectory", description="Model parameters at which FGD's gradient generator is trained."
    )
