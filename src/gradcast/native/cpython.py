"""Lets kernels read Python objects through CPython's stable ABI. An object is passed as its address, `id(object)`.

Every function needs the GIL, which a `kernel_with_gil` keeps. References are borrowed.
"""

import sys
from typing import Any

from numba import types

from gradcast.native import intrinsic

_TYPE_OFFSET = object.__basicsize__ - tuple.__itemsize__  # `ob_type` is the last word of an object's header


def has_gil() -> bool:
    """Return False on a free-threaded interpreter, where another thread could free a borrowed reference."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _declare_function(name: str, return_type: Any, pointer_count: int) -> Any:
    return types.ExternalFunction(name, return_type(*[types.intp] * pointer_count))


clear_error = _declare_function("PyErr_Clear", types.void, 0)
get_list_size = _declare_function("PyList_Size", types.intp, 1)
get_list_item = _declare_function("PyList_GetItem", types.intp, 2)
get_dict_item = _declare_function("PyDict_GetItem", types.intp, 2)  # 0 if the key is absent
get_next_dict_entry = _declare_function("PyDict_Next", types.intc, 4)  # (dict, &position, &key, &value); 0 at the end
read_integer = _declare_function("PyLong_AsLongLongAndOverflow", types.int64, 2)  # (int, &has_overflowed)
read_float = _declare_function("PyFloat_AsDouble", types.float64, 1)
read_utf8 = _declare_function("PyUnicode_AsUTF8AndSize", types.intp, 2)  # (str, &length); 0 and an error if invalid


@intrinsic
def get_type(_: Any, address: Any) -> Any:
    """Return the address of an object's exact type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = context.get_value_type(types.intp)
        return builder.load(builder.inttoptr(builder.add(args[0], word(_TYPE_OFFSET)), word.as_pointer()))

    return types.intp(types.intp), generate
