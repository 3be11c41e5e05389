from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.policies.iu import IncrementalUpdate

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "threads": 1}


def create_period(index, row_count, positive_count):
    rng = np.random.default_rng(index)
    labels = np.arange(row_count) < positive_count
    time = date(2024, 1, 1) + timedelta(days=index)
    return pl.DataFrame({"time": time, "label": labels, "site": rng.choice(list("abcde"), row_count)})


def predict_mean(learner):
    return learner.predict(create_period(99, 200, 0)).mean()


@pytest.mark.parametrize("policy", ["iu", "lookahead", "bu-2", "fgd-2", "spmf-2"])
@pytest.mark.parametrize("positive_count", [4, 1996])
def test_first_period_gives_calibrated_odds(policy, positive_count):
    mean = predict_mean(gradcast.Learner(**OPTIONS, policy=policy).update(create_period(0, 2000, positive_count)))
    assert min(mean, 1 - mean) == pytest.approx(0.002, rel=0.3)


@pytest.mark.parametrize("first_counts", [(3, 1), (10, 0), (1000, 0)])
def test_unrepresentative_first_period_is_revised_after_a_restart(first_counts, tmp_path):
    gradcast.Learner(**OPTIONS, policy="iu").update(create_period(0, *first_counts)).save(tmp_path)
    learner = gradcast.Learner.load(tmp_path).update(create_period(1, 4000, 12))
    assert predict_mean(learner) == pytest.approx(0.003, rel=0.3)


@pytest.mark.parametrize("scale", [0.001, 1])
def test_prior_applies_sample_weights(scale):
    period = create_period(0, 1000, 100).with_columns(w=pl.when("label").then(1).otherwise(50) * scale)
    learner = gradcast.Learner(**OPTIONS | {"lr": 1e-6}, policy="iu", weight="w").update(period)
    assert predict_mean(learner) == pytest.approx(100 / 45_100, rel=0.2)


class ModelOnlyState(IncrementalUpdate):
    def state(self):
        return {"own": self.model.state()}

    def restore(self, state):
        self.model.restore(state["own"])


def test_prior_is_not_added_again_if_a_policy_does_not_store_it(tmp_path):
    gradcast.Learner(**OPTIONS, policy=ModelOnlyState).update(create_period(0, 1000, 50)).save(tmp_path)
    learner = gradcast.Learner.load(tmp_path, trust=ModelOnlyState).update(create_period(1, 1000, 50))
    assert predict_mean(learner) == pytest.approx(0.05, rel=0.2)
