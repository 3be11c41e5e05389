"""Rank 0's proxy for an object that is sharded over all ranks."""

import copy
import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from gradcast.distributed.rpc import get_coordinator
from gradcast.distributed.sharded_state import gather_state, get_state_spec, scatter_state

_handle_counter = itertools.count()


class ShardedProxy:
    """Calls `factory(*arguments)` on every rank, and represents the results as one object.

    A method call runs on every rank, takes positional arguments only, and returns rank 0's result. Any other
    attribute is read from rank 0's shard. State is saved and loaded in the unsharded layout.
    """

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._handle = next(_handle_counter)
        get_coordinator().call_all_ranks(_create_object, self._handle, factory, arguments)
        weakref.finalize(self, get_coordinator().release, self._handle)

    def __getattr__(self, name: str) -> Any:
        value = _get_attribute(self._handle, name)
        return partial(self._call_method, name) if inspect.ismethod(value) else value

    def __deepcopy__(self, _: Any) -> "ShardedProxy":
        return ShardedProxy(_copy_object, self._handle)

    def _call_method(self, name: str, *arguments: Any) -> Any:
        call_all_ranks = get_coordinator().call_all_ranks
        if name in ("state", "state_dict"):
            return call_all_ranks(_save_state, self._handle, name)
        if name in ("restore", "load_state_dict"):
            (state,) = arguments
            return call_all_ranks(_load_state, self._handle, name, get_state_spec(state), state=state)
        return call_all_ranks(_call_local_method, self._handle, name, arguments)


def _get_attribute(handle: int, name: str) -> Any:
    return getattr(get_coordinator().objects[handle], name)


# The functions below run on every rank.


def _create_object(handle: int, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    get_coordinator().objects[handle] = factory(*arguments)


def _copy_object(handle: int) -> Any:
    return copy.deepcopy(get_coordinator().objects[handle])


def _call_local_method(handle: int, method_name: str, arguments: tuple[Any, ...]) -> Any:
    return _get_attribute(handle, method_name)(*arguments)


def _save_state(handle: int, method_name: str) -> Any:
    return gather_state(_get_attribute(handle, method_name)())


def _load_state(handle: int, method_name: str, state_spec: Any, state: Any = None) -> None:
    _get_attribute(handle, method_name)(scatter_state(state_spec if state is None else state))
