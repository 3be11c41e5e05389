"""Each column's contribution to a row's logit: its Shapley value against a background of typical rows."""

from gradcast.explanation.explainer import DEFAULT_PERMUTATIONS, Explainer

__all__ = ["DEFAULT_PERMUTATIONS", "Explainer"]
