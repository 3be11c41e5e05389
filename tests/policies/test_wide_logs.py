import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import gradcast
from gradcast.engine.objective import compute_logloss
from gradcast.policies.lookahead.coefficient_sharing import MAX_UNSHARED_FIELDS

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "threads": 1}
ROW_COUNT = 600  # per period


def simulate_wide_log(column_count, copy_fraction=0.0):
    """Only the last column has an effect. Each other cell copies it with the probability `copy_fraction`."""
    rng, row_count = np.random.default_rng(0), 5 * ROW_COUNT
    values = rng.integers(0, 4, (row_count, column_count))
    values = np.where(rng.random(values.shape) < copy_fraction, values[:, -1:], values)
    probabilities = expit(values[:, -1] - 2.5)
    times = np.datetime64("2024-01-01") + np.arange(row_count) // ROW_COUNT
    log = pl.DataFrame({"time": times, "label": rng.random(row_count) < probabilities})
    return log.hstack(pl.DataFrame(np.array(list("abcd"))[values])), probabilities


@pytest.mark.parametrize("copy_fraction", [0.0, 0.5])
def test_wide_log_is_learned_without_diverging(copy_fraction):
    log, true_probabilities = simulate_wide_log(300, copy_fraction)
    learner = gradcast.Learner(**OPTIONS, policy="iu").update(log[:-ROW_COUNT])
    labels = log["label"][-ROW_COUNT:].to_numpy().astype(np.float32)
    candidates = learner.predict(log[-ROW_COUNT:]), true_probabilities[-ROW_COUNT:], labels.mean()
    loss, true_loss, constant_loss = (compute_logloss(labels, candidate).mean() for candidate in candidates)
    assert constant_loss - loss > 0.4 * (constant_loss - true_loss)


@pytest.mark.parametrize("label_delay", [0, 1])
def test_wide_lookahead_has_a_bounded_hessian_and_resumes_exactly(label_delay, tmp_path):
    log, _ = simulate_wide_log(100)
    learner = gradcast.Learner(**OPTIONS, policy="lookahead", label_delay=label_delay).update(log[:-ROW_COUNT])
    policy = learner.policy
    assert len(policy.regression.hessian) == 5 + 20 * (MAX_UNSHARED_FIELDS + 1)
    assert policy.alpha_indices[policy.model.fields.index("column_99")] < MAX_UNSHARED_FIELDS

    learner.save(tmp_path)
    resumed = gradcast.Learner.load(tmp_path).update(log[-ROW_COUNT:])
    np.testing.assert_array_equal(resumed.predict(log[:50]), learner.update(log[-ROW_COUNT:]).predict(log[:50]))
