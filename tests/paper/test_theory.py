"""The paper's bounds, on runs with δ-stopping. Its sup over θ is taken along the trajectory, which is stricter."""

import numpy as np
import pytest
from scipy.optimize import minimize

from gradcast.backtesting.analysis.gradients import compute_diagnostics
from gradcast.policies.fgd.linear import LinearFutureGradient
from gradcast.training.progressive_validation import ProgressiveValidator
from tests.policies.policy_fixtures import SEASON, create_settings, simulate_dataset

DELTA = 0.01


def run_diagnostics(policy, w, **options):
    settings = create_settings(policy, smooth=w, delta=DELTA, warmup=7, lr=0.03, hidden=(16,), **options)
    diagnostics = compute_diagnostics(simulate_dataset("weekly", 14, 400), settings, SEASON).to_dict()
    assert max(period["optimization_error"] for period in diagnostics["periods"]) < DELTA**2
    return diagnostics


def assert_regret_bound(diagnostics, error_key):
    """Assert that the bound holds in each period, and is tight enough that a wrong power of w would fail."""
    w = diagnostics["window"]
    for values in (*diagnostics["periods"], diagnostics):
        assert values["local_regret"] <= 2 * DELTA**2 + 2 / w**2 * values[error_key]
    assert diagnostics["local_regret"] > 2 * DELTA**2 + 0.2 / w**2 * diagnostics[error_key]


@pytest.mark.parametrize("model", ["fm", "deepfm"])
@pytest.mark.parametrize("w", [1, 3])
def test_proposition_1(w, model):
    assert_regret_bound(run_diagnostics(f"bu-{w}", w, model=model), "gradient_variation")


@pytest.mark.parametrize("w", [1, 3])
@pytest.mark.parametrize(
    ("policy", "options"),
    [("fixed", {"lag_weights": (1, 0, 0, 0, 3)}), ("fgd-3", {"model": "deepfm"}), ("fgd-linear-7", {})],
)
def test_theorem_1(policy, options, w):
    assert_regret_bound(run_diagnostics(policy, w, **options), "forecast_error")


class RecordingPolicy(LinearFutureGradient):
    """Records each period's loss h_t, with the lag weights chosen before it was known."""

    def generate_weights(self, period, loss):
        if loss:
            self.rounds.append((*loss, self.lag_weights))
        return super().generate_weights(period, loss)


def compute_mean_regrets(rounds):
    """Return the mean regret against the best fixed weights in hindsight: of the online and of uniform weights."""
    grams, targets, chosen = map(np.array, zip(*rounds, strict=True))
    gram, target, uniform = grams.mean(axis=0), targets.mean(axis=0), np.full(7, 1 / 7)

    def compute_loss(a):
        return a @ gram @ a - 2 * a @ target

    best = minimize(
        compute_loss, uniform, bounds=[(0, 1)] * 7, constraints={"type": "eq", "fun": lambda a: a.sum() - 1}
    ).fun
    online = np.mean(np.einsum("ti,tij,tj->t", chosen, grams, chosen) - 2 * (chosen * targets).sum(axis=1))
    return online - best, compute_loss(uniform) - best


@pytest.mark.parametrize("model", ["fm", "deepfm"])
def test_theorem_2(model):
    policy = RecordingPolicy(create_settings(model=model), SEASON, 7)
    policy.rounds = []
    ProgressiveValidator(policy).learn_steps(simulate_dataset("weekly", 263, 1000))
    online, uniform = zip(*(compute_mean_regrets(policy.rounds[:periods]) for periods in (16, 64, 256)), strict=True)
    assert online[0] > online[1] > online[2]
    assert online[2] < online[0] / 4  # 16 times the periods, and the theorem's 1/√T
    assert online[2] < uniform[2] / 5
