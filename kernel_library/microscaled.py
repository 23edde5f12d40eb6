"""Block-scaled formats (MX and NVFP4): quantising, laying out the scales, and multiplying."""

from math import floor, log2
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware.block_formats import ATOM_BLOCKS, ATOM_ROWS, ATOM_SHAPE, BLOCK_FORMATS, GROUP, BlockFormat
from ..hardware.dtypes import DTYPES
from .dense_matmul import result_dtype
from .dispatch import KernelChoice, LibraryFunction, array

LINES, LINE_BYTES = ATOM_SHAPE
STEP_BYTES = 128  # The bytes of K in one step of the loop, which is one swizzled row.
F32_MANTISSA, F32_BIAS = 23, 127
NAN_POWER, NAN_E4M3 = 0xFF, 0x7F


def _exponent(x: Any) -> Any:
    return (x.bitcast(wl.i32) >> F32_MANTISSA & 0xFF) - F32_BIAS


def _power(exponent: Any) -> Any:
    return (exponent + F32_BIAS << F32_MANTISSA).bitcast(wl.f32)


def _encoded(x: Any, format: BlockFormat) -> Any:
    """Encode each f32 as the nearest code. Ties round to even, and values out of range saturate."""
    size, least = wl.fmin(wl.abs(x), format.largest), 2 - 2 ** (format.exponent - 1)
    exponent = wl.maximum(_exponent(size), least)
    steps = wl.round(size * _power(format.mantissa - exponent)).astype(wl.i32)
    sign = x.bitcast(wl.i32) >> 31 & 1
    return sign << format.bits - 1 | (exponent - least << format.mantissa) + steps


def _scale(top: Any, format: BlockFormat) -> tuple[Any, Any]:
    """Given each block's largest magnitude, return its scale's code and a function to divide by it."""
    if format.scales_by_powers:
        exponent = wl.maximum(_exponent(top) - floor(log2(format.largest)), -F32_BIAS)
        return wl.where(wl.isfinite(top), exponent + F32_BIAS, NAN_POWER), lambda x: x * _power(-exponent)
    scale = (top / format.largest).astype(wl.f8e4m3)
    code = wl.where(wl.isfinite(top), scale.bitcast(wl.u8).astype(wl.i32), NAN_E4M3)
    return code, lambda x: wl.where(code == 0, 0.0, x / scale.astype(wl.f32))


@wl.kernel
def quantizing(x: Any, NAME: wl.Const) -> Any:
    format, (rows, k_size) = BLOCK_FORMATS[NAME], x.shape
    size, group = format.block // format.per_byte, GROUP // format.per_byte
    scales = wl.empty((rows, wl.cdiv(k_size, format.block)), wl.u8)
    codes = wl.empty((rows, scales.shape[1] * size), wl.u8)
    for i, j in wl.grid(scales.shape, step=(ATOM_ROWS, 1)):
        block = x.load((i, j * format.block), (ATOM_ROWS, format.block)).astype(wl.f32)
        scale, divided = _scale(wl.abs(block).max(axis=1, keepdims=True), format)
        scales.store((i, j), scale)
        # Each byte has bits of at most two codes.
        row, byte = i + wl.arange(ATOM_ROWS)[:, None], wl.arange(size)[None, :]
        first, packed = byte % group * 8 // format.bits, 0
        for later in wl.static_range(1 if format.bits == 8 else 2):
            column = j * format.block + byte // group * GROUP + first + later
            inside = (row < rows) & (column < k_size) & (first + later < GROUP)
            element = x.gather((row, column), mask=inside).astype(wl.f32)
            packed = packed | _encoded(divided(element), format) << later * format.bits
        codes.store((i, j * size), packed >> byte % group * 8 % format.bits & 0xFF)
    return codes, scales


def _laid_out(scales: Any) -> Any:
    rows, blocks = scales.shape
    atoms = wl.empty((wl.cdiv(rows, ATOM_ROWS), wl.cdiv(blocks, ATOM_BLOCKS) * LINES, LINE_BYTES), wl.u8)
    for i, j in wl.grid(atoms.shape[:2], step=(1, LINES)):
        line, byte = wl.arange(LINES)[:, None], wl.arange(LINE_BYTES)[None, :]
        row = i * ATOM_ROWS + byte // ATOM_BLOCKS * LINES + line
        block = j // LINES * ATOM_BLOCKS + byte % ATOM_BLOCKS
        atoms[i].store((j, 0), scales.gather((row, block), mask=(row < rows) & (block < blocks)))
    return atoms


@wl.kernel
def laying_out(scales: Any) -> Any:
    return _laid_out(scales)


def _operand(codes: Any, atoms: Any, row: Any, k: Any, rows: int, name: str) -> Any:
    lines = STEP_BYTES // BLOCK_FORMATS[name].atom_bytes * LINES
    at = [(row // ATOM_ROWS + part, k // STEP_BYTES * lines, 0) for part in range(rows // ATOM_ROWS)]
    scales = [atoms.load(place, (lines, LINE_BYTES)) for place in at]
    return wl.dequantize(codes.load((row, k), (rows, STEP_BYTES)), scales, name)


@wl.kernel
def block_scaled_product(
    a: Any, b: Any, a_scale: Any, b_scale: Any, NAMES: wl.Const, DTYPE: wl.Const, BN: wl.Const
) -> Any:
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K, "the columns of `a` must be as many as the rows of `b`"
    left = a_scale if a_scale.ndim == 3 else _laid_out(a_scale)
    right = b_scale if b_scale.ndim == 3 else _laid_out(b_scale.T)
    for atoms, rows in ((left, M), (right, N)):
        wanted = wl.cdiv(rows, ATOM_ROWS), wl.cdiv(K, BLOCK_FORMATS[NAMES[0]].atom_bytes) * LINES, LINE_BYTES
        assert atoms.shape == wanted, "the scales must cover their matrix"
    c = wl.empty((M, N), DTYPE)
    for i, j in wl.grid(c.shape, step=(ATOM_ROWS, BN)):
        acc = wl.zeros((ATOM_ROWS, BN), wl.f32)
        for k in range(0, K, STEP_BYTES):
            acc += _operand(a, left, i, k, ATOM_ROWS, NAMES[0]) @ _operand(b.T, right, j, k, BN, NAMES[1]).T
        c.store((i, j), acc)
    return c


def _format(name: Any) -> BlockFormat:
    if not isinstance(name, str) or name not in BLOCK_FORMATS:
        raise ArgumentError(f"`format` is {name!r}; choose from {', '.join(BLOCK_FORMATS)}")
    return BLOCK_FORMATS[name]


def _bytes(value: Any, name: str, ranks: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    """The shape of an argument that must hold codes or scales."""
    found = array(value, name)
    if found.format != "ui8" or len(found.shape) not in ranks:
        raise ArgumentError(
            f"`{name}` holds {DTYPES[found.format].numpy} in the shape {found.shape}; "
            "give a matrix of uint8, as quantize_blocks makes"
        )
    return tuple(found.shape)


@LibraryFunction
def quantize_blocks(x: Any, format: str) -> KernelChoice:
    """Quantize a matrix to a block-scaled `format`, such as "mxfp8", and return `(codes, scales)` as uint8.

    The blocks run along the rows, and the last block of a row is padded with zeros.
    """
    _format(format)
    if len(shape := array(x, "x", floats=True).shape) != 2:
        raise ArgumentError(f"`x` has the shape {shape}; give a matrix")
    return KernelChoice(quantizing, {"x": x, "NAME": format})


@LibraryFunction
def lay_out_scales(scales: Any) -> KernelChoice:
    """Reorder the `[rows, blocks]` scales of `quantize_blocks` into the layout that the tensor cores read."""
    _bytes(scales, "scales")
    return KernelChoice(laying_out, {"scales": scales})


def block_scaled(
    arrays: dict[str, Any], format: Any, out_dtype: Any, tile: tuple[int, ...] | None
) -> KernelChoice:
    """Choose the kernel for a call of `scaled_matmul` that has a `format`."""
    names = tuple(format) if isinstance(format, tuple | list) and len(format) == 2 else (format, format)
    left, right = map(_format, names)
    if left.kind != right.kind:
        raise ArgumentError(f"cannot multiply {names[0]} by {names[1]}; only 8- and 6-bit formats mix")
    (m, k), (k_size, n) = _bytes(arrays["a"], "a"), _bytes(arrays["b"], "b")
    blocks, spare = divmod(k, left.block // left.per_byte)
    if k != k_size or spare:
        raise ArgumentError(
            f"cannot multiply the shapes {(m, k)} and {(k_size, n)}; they must be [M, K] and [K, N], "
            f"with K in bytes and a multiple of {left.block // left.per_byte}"
        )
    for name, rows, plain in (("a_scale", m, (m, blocks)), ("b_scale", n, (blocks, n))):
        atoms = wl.cdiv(rows, ATOM_ROWS), wl.cdiv(blocks, ATOM_BLOCKS) * LINES, LINE_BYTES
        if (shape := _bytes(arrays[name], name, (2, 3))) not in (plain, atoms):
            raise ArgumentError(
                f"`{name}` has the shape {shape}; give {plain}, or {atoms} from lay_out_scales"
            )
    rows, columns = tile[:2] if tile else (ATOM_ROWS, ATOM_ROWS * (1 + (n > ATOM_ROWS)))
    if rows != ATOM_ROWS or columns not in (ATOM_ROWS, 2 * ATOM_ROWS):
        raise ArgumentError(f"`tile` is {tile}; block-scaled matmuls take 128 rows, and 128 or 256 columns")
    constants = {"NAMES": names, "DTYPE": result_dtype(out_dtype, "bf16"), "BN": columns}
    return KernelChoice(block_scaled_product, arrays | constants)
