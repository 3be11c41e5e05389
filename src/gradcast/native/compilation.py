"""Reduce Numba's overhead: of compiling helpers, which only other kernels call, and of calling a kernel.

Numba emits machine code for every function. A caller links the callee's IR and emits it again, so for a helper the
first copy is never run. If Numba renames an overridden method, compilation is slower but still correct.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numba
from llvmlite import binding
from numba.core import codegen, compiler

_entry_points: dict[tuple[Any, Hashable], Callable[..., Any]] = {}


class _HelperLibrary(codegen.JITCodeLibrary):
    def _finalize_final_module(self: Any) -> None:
        """Keep a copy of the optimized IR for callers, and emit only the module's variables."""
        self._finalized = True
        self._get_module_for_linking()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = binding.Linkage.available_externally
        super()._finalize_final_module()


class _InlinedLibrary(_HelperLibrary):
    """Its functions are optimized after they are inlined. Others need both rounds: with one, the FM is 25% slower."""

    def _optimize_functions(self: Any, ll_module: Any) -> None:
        ll_module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass


class HelperCompiler(compiler.Compiler):
    def compile_extra(self, func: Any) -> Any:
        library_class = _InlinedLibrary if self.state.flags.forceinline else _HelperLibrary
        self.state.library = library_class(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


def call_unchecked(kernel: Any, signature_key: Hashable, *arguments: Any) -> Any:
    """Call a kernel without inferring the types of `arguments`, which takes about 1 µs for each named tuple.

    All calls with one `signature_key` must pass the same types, and only C-contiguous arrays.
    """
    try:
        entry_point = _entry_points[kernel, signature_key]
    except KeyError:
        entry_point = _entry_points[kernel, signature_key] = kernel.compile(tuple(map(numba.typeof, arguments)))
    return entry_point(*arguments)
