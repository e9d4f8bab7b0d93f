"""One matrix product that finds its operands through tables of offsets, so that it serves every pass of a layer."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from qfleet.common.kernels.floats import kernel

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
HAS_FP32 = {"+avx2", "+fma"} <= _FEATURES
HAS_BF16 = "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES  # torch's kernels can use AMX, and these cannot

LANES = 16
# A tile's sums stay in registers: 16 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS, _WIDEST = (8, 2 * LANES) if "+avx512f" in _FEATURES else (6, LANES)


class Product(NamedTuple):
    """out[out_rows[i] + out_columns[j]] += the sum over k of a[a_rows[i] + a_steps[k]] * b[b_steps[k] + j].

    The arrays are flat, `a` and `b` hold bits, and the offsets are int64. Columns come in whole runs of LANES.
    In bf16 each step multiplies two neighbouring values of `a` by two of `b`, which are at b_steps[k] + 2j.
    """

    a: np.ndarray
    a_rows: np.ndarray
    a_steps: np.ndarray
    b: np.ndarray
    b_steps: np.ndarray
    out: np.ndarray
    out_rows: np.ndarray
    out_columns: np.ndarray


class _Bf16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _Bf16()


def _emit_tile(builder: Any, arrays: Any, bf16: bool, first_row: Any, column: Any, vectors: int) -> None:
    """`arrays` is a Product of numba's array structures. A tile that overhangs the last row repeats it."""
    sums_type, index = ir.VectorType(ir.FloatType(), LANES), column.type
    operand_type = ir.VectorType(_BF16, 2 * LANES) if bf16 else sums_type
    name = "llvm.x86.avx512bf16.dpbf16ps.512" if bf16 else f"llvm.fmuladd.v{LANES}f32"
    order = (lambda a, b, total: [total, a, b]) if bf16 else (lambda a, b, total: [a, b, total])
    kind = ir.FunctionType(sums_type, order(operand_type, operand_type, sums_type))
    multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)

    def entry(table: Any, at: Any) -> Any:
        return builder.load(builder.gep(table.data, [at]))

    def pointer(start: Any, offset: Any, to: Any) -> Any:
        return builder.bitcast(builder.gep(start, [offset]), to.as_pointer())

    last = builder.sub(arrays.a_rows.nitems, index(1))
    rows = [builder.add(first_row, index(row)) for row in range(_ROWS)]
    rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
    columns = [builder.add(column, index(LANES * vector)) for vector in range(vectors)]
    a_starts = [builder.gep(arrays.a.data, [entry(arrays.a_rows, row)]) for row in rows]
    b_starts = [builder.gep(arrays.b.data, [builder.mul(at, index(1 + bf16))]) for at in columns]
    places = [
        pointer(arrays.out.data, builder.add(entry(arrays.out_rows, row), entry(arrays.out_columns, at)), sums_type)
        for row in rows
        for at in columns
    ]
    sums = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
    with cgutils.for_range(builder, arrays.a_steps.nitems) as loop:
        a_step, b_step = entry(arrays.a_steps, loop.index), entry(arrays.b_steps, loop.index)
        bs = [builder.load(pointer(start, b_step, operand_type), align=2) for start in b_starts]
        lanes = ir.VectorType(ir.IntType(32), LANES)(None)
        for row, start in enumerate(a_starts):
            word = builder.load(pointer(start, a_step, ir.VectorType(ir.FloatType(), 1)), align=2)
            a = builder.bitcast(builder.shuffle_vector(word, word, lanes), operand_type)
            for b, total in zip(bs, sums[row * vectors :], strict=False):
                builder.store(builder.call(multiply_add, order(a, b, builder.load(total))), total)
    for total, place in zip(sums, places, strict=True):
        builder.store(builder.load(total), place, align=4)


@intrinsic(prefer_literal=True)
def _tile(typing_context: Any, product: Any, first_row: Any, column: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = zip(product, cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        arrays = Product(*(context.make_array(kind)(context, builder, value) for kind, value in values))
        bf16 = product[0].dtype == types.uint16
        _emit_tile(builder, arrays, bf16, arguments[1], arguments[2], width.literal_value // LANES)

    return types.void(product, types.intp, types.intp, width), emit


@kernel
def multiply(product: Product) -> None:
    """Nothing is checked. Within 2 * LANES neighbouring columns, no two rows may share a place in `out`."""
    rows, columns = len(product.a_rows), len(product.out_columns)
    wide = columns - columns % _WIDEST
    for column in range(0, wide, _WIDEST):
        for row in range(0, rows, _ROWS):
            _tile(product, row, column, _WIDEST)
    for row in range(0, rows if wide < columns else 0, _ROWS):
        _tile(product, row, wide, LANES)


@kernel
def aligned(count: int, like: np.ndarray) -> np.ndarray:
    """An empty flat array that starts on a cache line."""
    raw = np.empty(count + 64, like.dtype)
    skip = -np.int64(raw.ctypes.data) % 64 // raw.itemsize
    return raw[skip : skip + count]


@kernel
def as_steps(rows: np.ndarray) -> np.ndarray:
    """Bits [rows, n], flat and ready to be summed over their rows: in bf16 each two are interleaved."""
    if rows.itemsize == 4:
        return rows.reshape(-1)
    count, size = rows.shape
    out = aligned((count + count % 2) * size, rows)
    for row in range(0, count, 2):
        words = out[row * size : (row + 2) * size].view(np.uint32)
        low, high, scale = rows[row], rows[min(row + 1, count - 1)], np.uint32(0x10000 * (row + 1 < count))
        for k in range(size):
            words[k] = np.uint32(low[k]) | np.uint32(high[k] * scale)
    return out


@kernel
def transposed_as_steps(rows: np.ndarray, columns: int) -> np.ndarray:
    """Bits [n, steps] as a flat `b` to be summed over those steps, with zeros in any columns from n on."""
    words = rows.view(np.uint32)
    turned = zeros(words.shape[1] * columns).view(np.uint32).reshape(-1, columns)
    for step in range(len(turned)):
        for row in range(len(words)):
            turned[step, row] = words[row, step]
    return turned.reshape(-1).view(rows.dtype)


@kernel
def zeros(count: int) -> np.ndarray:
    out = aligned(count, np.empty(0, np.float32))
    for k in range(count):
        out[k] = 0
    return out


@kernel
def every(count: int, stride: int) -> np.ndarray:
    offsets = np.empty(count, np.int64)
    for k in range(count):
        offsets[k] = k * stride
    return offsets
