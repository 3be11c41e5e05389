"""The model, its objective, its optimizers and their kernels. The engine has no notion of periods or time."""

from gradcast.engine.factory import create_model
from gradcast.engine.model import LogitAdjustment, Model, Parameters

__all__ = ["LogitAdjustment", "Model", "Parameters", "create_model"]
