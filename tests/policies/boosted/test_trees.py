import lightgbm
import numpy as np
import pytest
from scipy.special import expit

from gradcast.policies.boosted import trees
from gradcast.policies.boosted.blend import OnlineBlend
from gradcast.sparse import SparseRows


@pytest.mark.parametrize("starts_from_logits", [True, False])
def test_kernel_gives_lightgbms_predictions(starts_from_logits):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(5001, 5)).astype(np.float32)
    matrix[:, 3] = 1 + np.spacing(np.float32(1)) * rng.integers(0, 4, len(matrix))  # adjacent float32 values
    logits = 2 * matrix[:, 0] * matrix[:, 1] + 3 * (matrix[:, 3] > 1)
    labels = (rng.random(len(matrix)) < expit(logits)).astype(np.float32)
    weights, initial_logits = np.ones_like(labels), matrix[:, 2].copy() if starts_from_logits else None
    parameters = {"num_iterations": 20, "num_leaves": 32, "min_data_in_leaf": 5, "min_sum_hessian_in_leaf": 0}
    ensemble = trees.TreeEnsemble.fit(matrix, labels, weights, initial_logits, **parameters)
    dataset = lightgbm.Dataset(matrix, labels, weight=weights, init_score=initial_logits)
    expected = lightgbm.train(trees._COMMON_PARAMETERS | parameters, dataset).predict(matrix, raw_score=True)
    assert np.diff(ensemble.split_offsets).max() == 31
    np.testing.assert_allclose(ensemble.predict(matrix.T.copy()), expected, atol=1e-5)


def test_constant_inputs_give_the_label_rate():
    labels = (np.arange(1000) % 4 == 0).astype(np.float32)
    ensemble = trees.TreeEnsemble.fit(np.zeros((1000, 3), np.float32), labels, np.ones_like(labels), None)
    np.testing.assert_allclose(expit(ensemble.predict(np.zeros((3, 2), np.float32))), 0.25, atol=1e-6)


def test_blend_finds_the_true_weights_within_bounds_despite_shocks_to_the_label_rate():
    rng, blend = np.random.default_rng(0), OnlineBlend(3)
    for _ in range(30):
        differences = rng.normal(size=(3, 4000)).astype(np.float32)
        logits = rng.normal(size=4000).astype(np.float32)
        true_logits = logits + 0.5 * differences[0] - 0.3 * differences[1] + rng.normal(0, 0.2)
        labels = (rng.random(4000) < expit(true_logits)).astype(np.float32)
        blend.add_period(SparseRows(np.zeros((4000, 0), np.uint32), labels, np.ones_like(labels)), logits, differences)
    np.testing.assert_allclose(blend.weights, [0.5, 0, 0], atol=0.03)
