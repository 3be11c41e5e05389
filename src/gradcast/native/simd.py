"""A float32 vector type for Numba, which LLVM keeps in SIMD registers, and other low-level intrinsics.

LLVM does not auto-vectorize loops as short as one embedding. A vector's width is part of its type:
`make_lanes(16)` is a tuple whose length passes the width to a kernel at compile time.
"""

import operator
from functools import reduce
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import lower_builtin, models, register_model, type_callable

from gradcast.native import intrinsic, kernel_inline
from gradcast.native.types import Float32Array

LANE_WIDTH = 8  # vector widths are multiples of this
_CPU_FEATURES = cast(Any, config).CPU_FEATURES  # None unless NUMBA_CPU_FEATURES replaces the host's
HAS_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if _CPU_FEATURES is None else _CPU_FEATURES)
STACK_BUFFER_SIZE = 8192  # floats
Lanes = tuple[int, ...]
_LN2 = float(np.log(2))
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


def make_lanes(width: int) -> Lanes:
    return (0,) * (width // LANE_WIDTH)


def round_up(size: int, multiple: int = LANE_WIDTH) -> int:
    return -(-size // multiple) * multiple


def allocate_aligned(*shape: int) -> Float32Array:
    """Return zeros that start on a cache line, so that a 64-byte row costs one cache miss instead of two."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        self.part_width = width & -width  # LLVM spills a vector whose width is not a power of two, so it is split
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.ArrayType(ir.VectorType(_FLOAT, vector.part_width), vector.width // vector.part_width)
        )


def emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of `array.flat[offset]`, for an intrinsic whose first two arguments are those."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def emit_call(builder: Any, name: str, return_type: Any, *args: Any, **flags: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args, **flags)


def _emit_parts(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> list[Any]:
    """Return the LLVM vectors that `value` consists of. A scalar is broadcast to the type `vector`."""
    if isinstance(value_type, Vector):
        return list(cgutils.unpack_tuple(builder, value))
    zero = ir.Constant(ir.VectorType(_FLOAT, vector.part_width), None)
    first = builder.insert_element(zero, context.cast(builder, value, value_type, types.float32), _INT(0))
    part = builder.shuffle_vector(first, zero, ir.Constant(ir.VectorType(_INT, vector.part_width), None))
    return [part] * (vector.width // vector.part_width)


@intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Load the vector that starts at `array.flat[offset]`."""
    vector = Vector(LANE_WIDTH * lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer_type = context.get_value_type(vector).as_pointer()
        return builder.load(builder.bitcast(emit_address(context, builder, signature, args), pointer_type), align=4)

    return vector(array, offset, lanes), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` starting at `array.flat[offset]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(emit_address(context, builder, signature, args), args[2].type.as_pointer())
        builder.store(args[2], pointer, align=4)

    return types.void(array, offset, vector), generate


@intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    vector = Vector(LANE_WIDTH * lanes.count)
    return vector(lanes), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.part_width}f32"
        total = reduce(builder.fadd, cgutils.unpack_tuple(builder, args[0]))
        return emit_call(builder, name, _FLOAT, _FLOAT(0), total, fastmath=("reassoc",))

    return types.float32(vector), generate


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """Take the square root of a vector or a float32, so that one optimizer formula serves both."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not isinstance(value, Vector):
            return emit_call(builder, "llvm.sqrt.f32", _FLOAT, args[0])
        name, parts = f"llvm.sqrt.v{value.part_width}f32", cgutils.unpack_tuple(builder, args[0])
        return cgutils.pack_array(builder, [emit_call(builder, name, part.type, part) for part in parts])

    return value(value), generate


@intrinsic
def maximum(_: Any, vector: Any, other: Any) -> Any:
    """Take the elementwise maximum of `vector` and a vector or a scalar. NaN in `vector` is kept."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [_emit_parts(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)]
        parts = [builder.select(builder.fcmp_ordered(">", b, a), b, a) for a, b in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, parts)

    return vector(vector, other), generate


@intrinsic
def _split_exponent(_: Any, vector: Any) -> Any:
    """Return (m, e) such that `vector` = m · 2ᵉ and √½ ≤ m < √2. The elements must be positive and normal."""
    pair = types.UniTuple(vector, 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(_INT, vector.part_width)
        shift, sqrt_half = (ir.Constant(words, [bits] * vector.part_width) for bits in (23, 0x3F3504F3))
        mantissas, exponents = [], []
        for part in cgutils.unpack_tuple(builder, args[0]):
            bits = builder.bitcast(part, words)
            exponent = builder.ashr(builder.sub(bits, sqrt_half), shift)
            mantissas.append(builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), part.type))
            exponents.append(builder.sitofp(exponent, part.type))
        return context.make_tuple(builder, pair, [cgutils.pack_array(builder, p) for p in (mantissas, exponents)])

    return pair(vector), generate


@kernel_inline
def log(vector: Any) -> Any:
    """Take the natural logarithm of positive elements, by the series ln m = 2 artanh((m − 1) / (m + 1))."""
    mantissa, exponent = _split_exponent(vector)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = 2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return exponent * _LN2 + ratio * series


def _create_prefetch_generator(is_write: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(emit_address(context, builder, signature, args), cgutils.voidptr_t)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(int(is_write)), _INT(3), _INT(1))

    return generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of `array.flat[offset]`. An out-of-bounds address is harmless."""
    return types.void(array, offset), _create_prefetch_generator(is_write=False)


@intrinsic
def prefetch_for_write(_: Any, array: Any, offset: Any) -> Any:
    """Like `prefetch`, and invalidate other cores' copies of the line, so that a store to it does not stall."""
    return types.void(array, offset), _create_prefetch_generator(is_write=True)


@intrinsic
def compute_nonzero_mask(_: Any, vector: Any) -> Any:
    """Return a uint64 whose bit i is set unless element i of the 64-element `vector` is zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.extract_value(args[0], 0)
        is_nonzero = builder.fcmp_unordered("!=", values, ir.Constant(values.type, None))
        return builder.bitcast(is_nonzero, ir.IntType(64))

    return types.uint64(vector), generate


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, which must not be 0."""
    return types.int64(word), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def transpose_tile(_: Any, target: Any, target_offset: Any, target_stride: Any, rows: Any) -> Any:
    """Store the transpose of `rows`, a tuple of 8 vectors of 8 elements, from `target.flat[target_offset]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors = [builder.extract_value(row, 0) for row in cgutils.unpack_tuple(builder, args[3])]
        # Each stage interleaves blocks of 1, 2 and then 4 elements, with masks that are single x86 instructions.
        for masks, pairs in (
            (((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)), ((0, 1), (2, 3), (4, 5), (6, 7))),
            (((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)), ((0, 2), (1, 3), (4, 6), (5, 7))),
            (((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)), ((0, 4), (1, 5), (2, 6), (3, 7))),
        ):
            constants = [ir.Constant(ir.VectorType(_INT, LANE_WIDTH), list(mask)) for mask in masks]
            vectors = [builder.shuffle_vector(vectors[i], vectors[j], mask) for i, j in pairs for mask in constants]
        address = emit_address(context, builder, signature, args)
        for vector in vectors[::2] + vectors[1::2]:
            builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)
            address = builder.gep(address, [args[2]])

    return types.void(target, target_offset, types.intp, rows), generate


@intrinsic
def allocate_stack_buffer(_: Any) -> Any:
    """Return STACK_BUFFER_SIZE uninitialized, aligned floats, which are valid until the calling kernel returns."""
    array_type = types.Array(types.float32, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            data = builder.alloca(_FLOAT, STACK_BUFFER_SIZE)
            data.align = 64
        array = context.make_array(array_type)(context, builder)
        size, itemsize = (context.get_constant(types.intp, value) for value in (STACK_BUFFER_SIZE, 4))
        context.populate_array(array, data=data, shape=[size], strides=[itemsize], itemsize=itemsize, meminfo=None)
        return array._getvalue()

    return array_type(), generate


@intrinsic
def as_byte_pointer(_: Any, address: Any) -> Any:
    """Cast an integer address to an indexable uint8 pointer. The memory's owner must outlive the pointer."""
    pointer = types.CPointer(types.uint8)
    return pointer(address), lambda _, builder, signature, args: builder.inttoptr(args[0], cgutils.voidptr_t)


@intrinsic
def swap_bytes(_: Any, word: Any) -> Any:
    """Reverse the byte order of an integer."""
    return word(word), lambda context, builder, _, args: builder.bswap(args[0])


def _register_operators(operators: tuple[Any, ...], instruction: str) -> None:
    """Implement `operators` with an LLVM `instruction`, between two vectors or a vector and a scalar."""

    def infer_type(left: Any, right: Any) -> Vector | None:
        return next((operand for operand in (left, right) if isinstance(operand, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, emit_instruction = signature.return_type, getattr(builder, instruction)
        operands = [_emit_parts(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)]
        parts = [emit_instruction(*pair, flags=("contract",)) for pair in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, parts)

    for function in operators:
        type_callable(function)(lambda _: infer_type)
        for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *operand_types)(generate)


_register_operators((operator.add, operator.iadd), "fadd")
_register_operators((operator.sub, operator.isub), "fsub")
_register_operators((operator.mul,), "fmul")
_register_operators((operator.truediv,), "fdiv")
