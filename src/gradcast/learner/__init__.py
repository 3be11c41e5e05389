"""`Learner`: a feature encoder and a policy that learn one period and predict the next."""

from gradcast.learner.api import Learner, ignore_only_outliers, load_learner, open_model
from gradcast.learner.late_labels import add_row_keys, evaluate_known_labels
from gradcast.learner.period_learner import ReplayCheckpoint, evaluate_step

__all__ = [
    "Learner",
    "ReplayCheckpoint",
    "add_row_keys",
    "evaluate_known_labels",
    "evaluate_step",
    "ignore_only_outliers",
    "load_learner",
    "open_model",
]
