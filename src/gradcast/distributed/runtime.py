"""Join a `torchrun` job, and create the local or sharded policy and encoder.

The command line imports this module at start-up, so all heavy imports are deferred.
"""

import os
from typing import TYPE_CHECKING, Any

from gradcast.errors import InputError, require_extra

if TYPE_CHECKING:
    from gradcast.config import Settings
    from gradcast.features import FeatureEncoder
    from gradcast.policies import Policy

_SHARDED_DEVICE = "ranks"  # internal value of `Settings.device` for a policy that every rank runs
_local_world_size = 0  # the number of ranks on this machine; 0 until `join_ranks` has joined a job


def is_distributed() -> bool:
    """Return whether this process has joined a job of several ranks."""
    return _local_world_size > 0


def join_ranks() -> None:
    """Under `torchrun`, shard every model that is created later over all ranks. Otherwise, do nothing.

    Call it first in a script. Only rank 0 returns: the other ranks serve its requests, and exit when it exits.

    Example:
        >>> import gradcast
        >>> gradcast.join_ranks()
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", lr=0.1, policy="iu")
    """
    global _local_world_size
    if is_distributed() or "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        return
    with require_extra("torch", "torchrun"):
        from gradcast.distributed.model import ShardedModel
        from gradcast.distributed.rpc import get_coordinator
    from gradcast.engine.factory import register_device

    register_device(_SHARDED_DEVICE, ShardedModel)
    _local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
    get_coordinator().start()


def create_policy(settings: "Settings", season: int) -> "Policy":
    """Return an untrained policy: a local one, or under `torchrun` a proxy for a sharded one."""
    from gradcast.native.threads import get_core_count
    from gradcast.policies import create_local_policy

    if not is_distributed():
        return create_local_policy(settings, season)
    if settings.device == "cuda":
        raise InputError("--device cuda is not supported under torchrun; run it without torchrun, on one GPU")
    thread_count = settings.threads or max(1, get_core_count() // _local_world_size)
    return _create_proxy(create_local_policy, settings.replace(device=_SHARDED_DEVICE, threads=thread_count), season)


def create_encoder(settings: "Settings") -> "FeatureEncoder":
    """Return an empty encoder. Under `torchrun`, its vocabulary and token strings are sharded."""
    from gradcast.features import FeatureEncoder

    if not is_distributed():
        return FeatureEncoder(settings)
    from gradcast.distributed.vocabulary import ShardedTokenStrings, ShardedVocabulary

    vocabulary = _create_proxy(ShardedVocabulary, settings.min_count)
    return FeatureEncoder(settings, vocabulary, _create_proxy(ShardedTokenStrings))


def _create_proxy(*factory_and_arguments: Any) -> Any:
    from gradcast.distributed.proxy import ShardedProxy

    return ShardedProxy(*factory_and_arguments)
