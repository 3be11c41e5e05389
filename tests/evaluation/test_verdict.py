import numpy as np
import pytest

from gradcast.evaluation.summary import BacktestSummary, BaselineSummary, PeriodMetrics, PolicySummary
from gradcast.evaluation.verdict import build_verdict

NOISE = np.tile([0.004, 0.002, -0.003, -0.003], 3) * np.repeat([1, -0.5, 1], 4)


def build_metrics(name, losses):
    losses = np.broadcast_to(losses, np.shape(losses) or 12)
    periods = [PeriodMetrics(number=0, rows=1, logloss=loss, logloss_on_baseline_rows=loss) for loss in losses]
    return {"name": name, "logloss": losses.mean(), "periods": periods}


def build_policy(name, losses, seconds=2.0, control=False):
    return PolicySummary(train_seconds=seconds, control=control, sees_future=False, **build_metrics(name, losses))


def get_verdict(*policies, baseline=None):
    """The first policy is the winner."""
    fields = {"policies": list(policies), "winner": policies[0].name, "baseline": baseline, "scored_rows": 12}
    return build_verdict(BacktestSummary.model_construct(**fields))


def test_verdict_reports_winner_gain_interval_and_training_time():
    verdict = get_verdict(build_policy("lookahead", 0.49, 3.0), build_policy("bu-3", 0.495), build_policy("iu", 0.5))
    assert verdict.to_dict() == {
        "outcome": "better",
        "against": "iu",
        "sentence": "Run lookahead rather than iu: its logloss is 2.00% lower (95% interval 2.00% to 2.00%), "
        "and it learns the whole log in 3 s (iu: 2 s).",
        "caveats": [],
    }


def test_an_insignificant_gain_is_not_recommended():
    verdict = get_verdict(build_policy("fgd-3", 0.4999 + NOISE), build_policy("iu", 0.5))
    assert verdict.outcome == "noise"
    assert verdict.sentence.startswith("The difference between fgd-3 and iu is within noise")


@pytest.mark.parametrize(("loss", "outcome", "prefix"), [(0.6, "better", "Run iu"), (0.4, "worse", "Keep your")])
def test_a_baseline_is_the_reference_even_if_it_is_named_like_a_policy(loss, outcome, prefix):
    baseline = BaselineSummary(rows=12, certain_and_wrong=0, **build_metrics("iu", loss))
    verdict = get_verdict(build_policy("iu", 0.5 + NOISE), build_policy("bu-3", 0.51), baseline=baseline)
    assert (verdict.outcome, verdict.against) == (outcome, "your baseline")
    assert verdict.sentence.startswith(prefix)


@pytest.mark.parametrize("winner", ["iu", "fgd-3"])
def test_the_runner_up_is_the_reference_if_iu_won_or_did_not_run(winner):
    others = build_policy("frozen", 0.505, control=True), build_policy("bu-5", 0.52), build_policy("bu-3", 0.51)
    assert get_verdict(build_policy(winner, 0.5), *others).against == "bu-3"


def test_one_policy_or_one_period_is_untested():
    assert get_verdict(build_policy("iu", 0.5)).outcome == "untested"
    assert get_verdict(build_policy("bu-3", [0.4]), build_policy("iu", [0.5])).outcome == "untested"


def test_caveats_list_a_cheaper_alternative_and_a_better_control():
    cheaper, control = build_policy("bu-3", 0.4901 + NOISE, 1.0), build_policy("frozen", 0.48, control=True)
    assert get_verdict(build_policy("fgd-3", 0.49, 3.0), cheaper, build_policy("iu", 0.5, 0.5), control).caveats == [
        "bu-3 is within noise of fgd-3, and trains in under half the time.",
        "The control frozen scored better than fgd-3: retraining may not pay.",
    ]


@pytest.mark.parametrize(
    ("calibration", "rows", "expected"), [(0.8, 1000, "low"), (1.1, 1000, "high"), (0.97, 10**6, None), (0.8, 5, None)]
)
def test_poor_calibration_is_named_unless_it_is_small_or_sampling_noise(calibration, rows, expected):
    winner = build_policy("lookahead", 0.49)
    winner.calibration = calibration
    for period in winner.periods:
        period.rows, period.label_rate = rows, 0.2
    verdict = get_verdict(winner, build_policy("iu", 0.5))
    assert (verdict.outcome, verdict.calibration) == ("better", expected)
    assert verdict.sentence.endswith(f"predictions are {abs(calibration - 1):.0%} too {expected}.") == bool(expected)


def test_open_periods_do_not_affect_the_gain():
    winner, reference = build_policy("lookahead", [0.49] * 10 + [9, 9]), build_policy("iu", 0.5)
    for period in (*winner.periods[10:], *reference.periods[10:]):
        period.is_open = True
    assert "2.00% lower" in get_verdict(winner, reference).sentence
