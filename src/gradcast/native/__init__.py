"""Building blocks of the Numba kernels: JIT decorators, SIMD vectors, hashing, threads and linear algebra."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numba
import numba.extending
from numba.core import compiler, event
from numba.core.compiler_lock import global_compiler_lock

from gradcast.native.cache import KernelCache, register_source
from gradcast.native.compilation import HelperCompiler


def _create_decorator(decorate: Callable[..., Any], is_cached: bool = False) -> Any:
    """Wrap one of Numba's decorators, so that the kernel cache tracks the function's source."""

    def decorate_and_register(function: Callable[..., Any]) -> Any:
        decorated = decorate(register_source(function))
        if is_cached:
            decorated._cache = KernelCache(function)  # the attribute that `cache=True` sets
        return decorated

    return decorate_and_register


def _create_jit(is_cached: bool = False, **options: Any) -> Any:
    options |= {"no_cfunc_wrapper": True, "pipeline_class": compiler.Compiler if is_cached else HelperCompiler}
    decorate = numba.njit(error_model="numpy", **options)
    return _create_decorator(decorate, is_cached)


# Kernels release the GIL, so that Python threads can run them concurrently. Those that allocate nothing also
# disable reference counting (`_nrt=False`), whose atomic updates would otherwise run in inner loops.
kernel = _create_jit(is_cached=True, nogil=True)
kernel_no_alloc = _create_jit(is_cached=True, nogil=True, _nrt=False)
kernel_with_gil = _create_jit(is_cached=True, _nrt=False)  # may read Python objects
kernel_fastmath = _create_jit(is_cached=True, nogil=True, fastmath={"reassoc", "contract"})  # vectorizes sums
kernel_helper = _create_jit(_nrt=False, no_cpython_wrapper=True)  # callable only from other kernels
kernel_inline = _create_jit(_nrt=False, no_cpython_wrapper=True, forceinline=True)
# Leaves a plain Python function, which kernels can also call and inline.
kernel_compatible = _create_decorator(
    numba.extending.register_jitable(error_model="numpy", _nrt=False, forceinline=True)
)
intrinsic = _create_decorator(numba.extending.intrinsic)


class _CompileNotice(event.Listener):
    """Explains why the first run is slow. Numba emits this event only on a cache miss."""

    def on_start(self, compile_event: event.Event) -> None:
        cache = compile_event.data["dispatcher"]._cache
        if isinstance(cache, KernelCache) and "GRADCAST_COMPILING" not in os.environ:
            os.environ["GRADCAST_COMPILING"] = "1"  # inherited by worker processes, which then print nothing
            advice = "Later runs reuse them."
            if not cache.find_writable_directory():
                advice = "To reuse them in later runs, set NUMBA_CACHE_DIR to a writable directory."
            print(f"Compiling gradcast's kernels for this machine. {advice}", file=sys.stderr)

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
if sys.platform != "win32":
    # A fork waits for any thread that is compiling or loading a kernel: the child could never acquire its lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
