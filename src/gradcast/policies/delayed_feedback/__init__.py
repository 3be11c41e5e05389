"""Learning from positives that become known after their period: `--label-time` and `--label-window`."""

from gradcast.policies.delayed_feedback.known_fractions import KnownFractions
from gradcast.policies.delayed_feedback.policy import DelayedFeedback
from gradcast.policies.delayed_feedback.reweighting import censor_rows

__all__ = ["DelayedFeedback", "KnownFractions", "censor_rows"]
