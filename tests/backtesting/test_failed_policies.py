import json

import numpy as np
import pytest

import gradcast
from gradcast.policies.iu import IncrementalUpdate

OPTIONS = {"time": "time", "label": "label", "lr": 0.1, "model": "fm", "jobs": 1, "warmup": 2}
LOG = gradcast.simulate(periods=5, rows=100)


class NanFromWarmup(IncrementalUpdate):
    failing_index, logit, failing_seeds = 0, np.nan, (0, 1)
    has_diverged = False

    def learn(self, period):
        super().learn(period)
        self.has_diverged = period.index >= self.failing_index and self.settings.seed in self.failing_seeds

    def compute_logits(self, rows):
        logits = super().compute_logits(rows)
        if self.has_diverged:
            logits[0] = self.logit
        return logits


class InfiniteWithSecondSeed(NanFromWarmup):
    failing_index, logit, failing_seeds = 2, -np.inf, (1,)


class NanAfterLastPeriod(NanFromWarmup):
    failing_index = 4


@pytest.mark.parametrize("policy", [NanFromWarmup, InfiniteWithSecondSeed, NanAfterLastPeriod])
def test_failed_policy_is_named_and_does_not_win(policy, tmp_path):
    options = {"seeds": 2, "out": tmp_path, "save_predictions": True}
    result = gradcast.backtest(LOG, policies=[policy, "frozen"], **OPTIONS | options)
    assert result.winner == "frozen"
    assert policy.__name__ in result.verdict
    assert policy.__name__ in (tmp_path / "report.html").read_text()
    assert result.table["logloss"].is_null().to_list() == [False, True]
    (failure,) = json.loads((tmp_path / "results.json").read_bytes())["failures"]
    assert failure["start"] == str(
        np.datetime64(LOG["time"].min(), "D") + np.timedelta64(policy.failing_index + 1, "D")
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_backtest_of_only_failed_policies_is_refused():
    with pytest.raises(gradcast.InputError, match=r"lookahead gave NaN or infinite logits"):
        gradcast.backtest(LOG, policies="lookahead", **OPTIONS | {"lr": 1e30})
