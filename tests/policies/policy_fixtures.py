"""Encoded simulated logs, and functions that run a policy on them."""

from functools import cache

import numpy as np

import gradcast
from gradcast.config import Settings
from gradcast.distributed.runtime import create_encoder, create_policy
from gradcast.logs import Log
from gradcast.training.dataset import encode_log
from gradcast.training.progressive_validation import ProgressiveValidator

SEASON = 7
BASE_OPTIONS = {"time": "time", "label": "label", "model": "fm", "threads": 1}


def create_settings(policy="iu", **options):
    return Settings.resolve(**BASE_OPTIONS | {"lr": 0.1, "policy": policy} | options)


def encode_dataset(table, **options):
    with Log(table, create_settings(**options)) as log:
        return encode_log(log, create_encoder(log.settings))


@cache
def simulate_dataset(drift, periods, rows):
    return encode_dataset(gradcast.simulate(drift=drift, periods=periods, rows=rows))


def create_named_policy(name, **options):
    return create_policy(create_settings(name, **options), SEASON)


def train_policy(policy, dataset):
    return ProgressiveValidator(policy).learn_steps(dataset)


def compute_progressive_logits(policy, dataset, first_index=0):
    """Train `policy` on `dataset`, and return the logits that it served from period `first_index` on."""
    scored_steps = ProgressiveValidator(policy).score_steps(dataset, range(first_index, len(dataset)))
    return np.concatenate([logits for _, logits in scored_steps])


def compute_flat_gradient(model, rows):
    return np.concatenate([part.ravel() for part in model.compute_gradients([rows])]).astype(np.float64)
