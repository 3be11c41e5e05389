"""Retraining policies: which rows to train on, with which weights, and which model to serve.

To add a built-in policy, subclass `Policy` or `WindowPolicy` in a new module and list it in `registry.POLICIES`.
A policy does not define the training loss: that is in `engine.objective`.
"""

from gradcast.policies.base import Policy
from gradcast.policies.registry import create_local_policy, get_policy_class, normalize_policy_name
from gradcast.policies.window import WindowPolicy

__all__ = ["Policy", "WindowPolicy", "create_local_policy", "get_policy_class", "normalize_policy_name"]
