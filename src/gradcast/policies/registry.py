"""Resolve a policy name, such as "bu-3" or "file.py:Name", to a class."""

import inspect
from functools import partial
from pkgutil import resolve_name

from gradcast import plugins
from gradcast.config import Settings
from gradcast.config.model import MAX_LAGS
from gradcast.errors import InputError
from gradcast.policies.base import Policy
from gradcast.policies.delayed_feedback import DelayedFeedback

# The suffix "-b" stands for a number of periods. Classes are imported on first use, because asmg needs torch.
POLICIES = {
    "boosted": "boosted.policy:Boosted",
    "lookahead": "lookahead.policy:LookAhead",
    "iu": "iu:IncrementalUpdate",
    "bu-b": "bu:BatchUpdate",
    "fgd-b": "fgd.neural:FutureGradient",
    "fgd-linear-b": "fgd.linear:LinearFutureGradient",
    "spmf-b": "spmf:ReservoirReplay",
    "asmg-b": "asmg.policy:ModelGeneration",
    "decay-b": "fixed_weights:ExponentialDecay",
    "fixed": "fixed_weights:FixedWeights",
    "constant": "controls:Constant",
    "frozen": "controls:Frozen",
    "ideal": "controls:Oracle",
}


def normalize_policy_name(text: str) -> str:
    """Return the name as results record it. Raise InputError if it names no policy."""
    name = text.strip() if plugins.is_import_path(text) else text.strip().lower()
    _resolve_policy(name)
    return name


def get_policy_class(name: str) -> type[Policy]:
    """Return the class for a normalized policy name."""
    return _resolve_policy(name)[0]


def create_local_policy(settings: Settings, season: int) -> Policy:
    """Create `settings.policy` in this process. `distributed.runtime.create_policy` shards it under torchrun."""
    policy_class, lag_arguments = _resolve_policy(normalize_policy_name(settings.policy))
    create_policy = partial(policy_class, settings, season, *lag_arguments)
    return DelayedFeedback(create_policy) if settings.label_time and not policy_class.sees_future else create_policy()


def _resolve_policy(name: str) -> tuple[type[Policy], list[int]]:
    """Return the class and its constructor arguments after `season`: [b] for a name with a suffix, otherwise []."""
    stem, lag_arguments = plugins.split_lag_suffix(name)
    registry_key = f"{stem}-b" if lag_arguments else name
    is_custom = plugins.is_import_path(name)
    if not is_custom and (registry_key not in POLICIES or name.endswith("-b")):
        raise InputError(
            f'there is no policy "{name}"; expected one of {", ".join(POLICIES)}, with a number for b, '
            "or your own as file.py:Name"
        )
    if lag_arguments and not 1 <= lag_arguments[0] <= MAX_LAGS:
        raise InputError(f'policy "{name}": the number of periods must be from 1 to {MAX_LAGS}')
    if is_custom:
        return _load_custom_policy(stem, lag_arguments), lag_arguments
    return resolve_name(f"gradcast.policies.{POLICIES[registry_key]}"), lag_arguments


def _load_custom_policy(import_path: str, lag_arguments: list[int]) -> type[Policy]:
    loaded = plugins.load_object(import_path)
    if not (isinstance(loaded, type) and issubclass(loaded, Policy)) or inspect.isabstract(loaded):
        raise InputError(f'policy "{import_path}": expected a Policy with `learn`, or a WindowPolicy with `forecast`')
    try:
        inspect.signature(loaded).bind("settings", "season", *lag_arguments)
    except TypeError:
        problem = "takes no number of periods" if lag_arguments else f"needs a number of periods, as in {import_path}-3"
        raise InputError(f'policy "{import_path}" {problem}') from None
    return loaded
