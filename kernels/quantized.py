"""Weights of 4 or 8 bits, with a scale for each group along K, beside 16-bit activations.

The weights are the left operand of the tensor cores, which can come from registers, and the activations a
narrow right one. A 16-bit word packs weights that are a whole stretch of K apart. One shift and one mask of a
tile of words then give a stretch of the operand, with every element already in the thread that needs it.
Products take the integers as they are, which is exact, and each group's sum is scaled in f32.

The packed format is stored by users, so it never changes: docs/kernels.md defines it.
"""

from numbers import Real
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware import choosing, wgmma
from ..hardware.formats import FORMATS
from ..hardware.shared_layout import SWIZZLE_ROWS
from .products import result_dtype
from .shipping import Choice, Shipped, array, check_tile, target

WORD_BITS, BYTE_BITS = 16, 8
BITS, GROUPS = (4, 8), (32, 64, 128, 256)
QUANTIZED_COLUMNS = 64  # Of `b`, for each block of `quantize`.
SMALLEST_F16 = 2.0**-24

# For each format: the bits of the least float whose mantissa counts in ones, and that mantissa's length.
WHOLE_NUMBERS = {wl.f16: (0x6400, 10), wl.bf16: (0x4300, 7)}
NIBBLE_PLACES = 2  # 4-bit integers are multiplied as quarters: whole ones would take a factor beyond bf16.
NIBBLE_UNIT = 2.0**-NIBBLE_PLACES

MOST_ROWS = 128  # Of `a` in a tile: a sum and a group's term then take 128 registers.
# For the operands and the terms of the groups that a step keeps in flight, by the blocks on a multiprocessor.
STEP_REGISTERS = {1: 192, 2: 128}
# Of a multiprocessor's weights, and the limits on the stages that hold them. More only delay the first.
BYTES_AHEAD, FEW_STAGES = 48 * 1024, (2, 4)


@wl.kernel
def pack(b: Any, BITS: wl.Const, GROUP: wl.Const) -> Any:
    (K, N), top, words = b.shape, 2 ** (BITS - 1) - 1, GROUP * BITS // WORD_BITS
    packed = wl.empty((wl.cdiv(K, GROUP), N, words), wl.i16)
    scales = wl.empty(packed.shape[:2], b.dtype if b.dtype in WHOLE_NUMBERS else wl.f32)

    for g, j in wl.grid(scales.shape, step=(1, QUANTIZED_COLUMNS)):
        stretches = [
            b.load((g * GROUP + k, j), (words, QUANTIZED_COLUMNS)).astype(wl.f32)
            for k in range(0, GROUP, words)
        ]
        largest = max(wl.abs(x).max(axis=0) for x in stretches)
        scale = (largest / top).astype(scales.dtype).astype(wl.f32)
        if scales.dtype is wl.f16:  # A subnormal scale may have been rounded down by far.
            scale = wl.where(scale * (top + 0.5) < largest, scale + SMALLEST_F16, scale)
        word = wl.zeros((words, QUANTIZED_COLUMNS), wl.i32)
        for place, x in enumerate(stretches):
            integers = wl.clip(wl.round(x / scale).astype(wl.i32), -top, top)  # NaN, as from 0 / 0, gives 0.
            word |= (integers & 2**BITS - 1) << BITS * place
        packed[g].store((j, 0), word.T)
        scales[g].store(j, scale)
    return packed.reshape(*scales.shape, GROUP // WORD_BITS, BITS), scales


def _from_byte(byte: Any, dtype: Any) -> list[Any]:
    """The integer in the low byte of each word, as a float. Setting a mantissa is cheaper than converting."""
    base, mantissa = WHOLE_NUMBERS[dtype]
    if mantissa >= BYTE_BITS:  # Flipping the sign bit adds 128.
        return [(byte & 0xFF ^ base + 0x80).bitcast(dtype) - (2**mantissa + 0x80)]
    # The sign bit falls in the exponent, where it doubles 2^mantissa.
    return [(byte & 0x7F | base).bitcast(dtype) - (byte & 0x80 | base).bitcast(dtype)]


def _from_nibbles(byte: Any, dtype: Any) -> list[Any]:
    """Likewise the two integers in that byte, times `NIBBLE_UNIT`. Neither needs a shift."""
    (base, mantissa), values = WHOLE_NUMBERS[dtype], []
    for low in wl.static_range(0, BYTE_BITS, 4):
        field, offset = byte & 15 << low ^ 8 << low, 8 * NIBBLE_UNIT
        if low + 4 <= mantissa:
            exponent = base - (low + NIBBLE_PLACES << mantissa)
            values.append((field | exponent).bitcast(dtype) - (2 ** (mantissa - low) * NIBBLE_UNIT + offset))
        else:  # Up to the first bit of the exponent, the bits of bf16 count in steps of 2^-133.
            values.append(wl.fma(field.bitcast(dtype), 2.0 ** (133 - low) * NIBBLE_UNIT, -offset))
    return values


def _unpacked(words: Any, bits: int, dtype: Any) -> Any:
    unpack, unsigned = _from_nibbles if bits == 4 else _from_byte, words.bitcast(wl.u16)
    return wl.concatenate(unpack(unsigned, dtype) + unpack(unsigned >> BYTE_BITS, dtype), axis=1)


@wl.kernel
def quantized_product(
    a: Any, packed: Any, scales: Any, BITS: wl.Const, GROUP: wl.Const, DTYPE: wl.Const, TILE: wl.Const
) -> Any:
    (BM, BN, BK), (M, K), (groups, N) = TILE, a.shape, scales.shape
    assert groups == wl.cdiv(K, GROUP), "the columns of `a` must be as many as the rows that were quantized"
    assert packed.shape == (groups, N, GROUP // WORD_BITS, BITS), (
        "`packed` must match `scales`, and have the bits and the group that were compiled for"
    )
    words, c = packed.reshape(groups, N, GROUP * BITS // WORD_BITS), wl.empty((M, N), DTYPE)

    # Sharing so few activations is not worth keeping two blocks in step.
    for j, i in wl.grid(N, M, step=(BN, BM), cluster=1):
        acc = wl.zeros((BN, BM), wl.f32)
        for g in range(0, groups, BK // GROUP):
            # Scales come by TMA, ahead of their use, only in whole panels.
            factors = scales.T.load((j, g), (BN, SWIZZLE_ROWS))
            tiles = [words[g + n].load((j, 0), (BN, GROUP * BITS // WORD_BITS)) for n in range(BK // GROUP)]
            terms = [
                _unpacked(tile, BITS, a.dtype) @ a.T.load(((g + n) * GROUP, i), (GROUP, BM))
                for n, tile in enumerate(tiles)
            ]
            for n, term in enumerate(terms):
                acc += term * factors[:, n : n + 1].astype(wl.f32)
        c.T.store((j, i), acc * 2**NIBBLE_PLACES if BITS == 4 else acc)
    return c


@Shipped
def quantize(b: Any, bits: int = 4, group: int = 128) -> Choice:
    """`(packed, scales)` for a [K, N] matrix: narrow integers, and a scale for each `group` along K."""
    shape = array(b, "b", floats=True).shape
    if len(shape) != 2:
        raise ArgumentError(f"`b` has the shape {shape}; it must be [K, N]")
    for name, value, choices in (("bits", bits, BITS), ("group", group, GROUPS)):
        if not isinstance(value, Real) or value not in choices:
            raise ArgumentError(f"`{name}` is {value!r}; give one of {', '.join(map(str, choices))}")
    return Choice(pack, {"b": b, "BITS": int(bits), "GROUP": int(group), "exact": True})


def _schedule(m: int, n: int, k: int, group: int, bits: int) -> dict[str, Any]:
    """A tile, its stages, and how many blocks share its sum: every multiprocessor should read weights."""
    rows = min(wl.cdiv(max(m, 1), wgmma.COLUMN_STEP) * wgmma.COLUMN_STEP, MOST_ROWS)
    few = "wgmma" in target().features and rows <= MOST_ROWS // 2
    # Two small blocks on a multiprocessor hide each other's waits. But each fetches `a` for itself, and TMA
    # is slow over rows that lie outside it.
    resident = 2 if few and m == rows <= MOST_ROWS // 4 else 1
    columns = wgmma.ROWS if n <= wgmma.ROWS else 2 * wgmma.ROWS // resident
    in_flight = min(STEP_REGISTERS[resident] // (group // 4 + rows), wl.cdiv(k, group), SWIZZLE_ROWS)
    if target().multiplies_by_warp and rows > MOST_ROWS // 4:  # `a` passes through registers too.
        rows, in_flight = min(rows, MOST_ROWS // 2), 1
    depth = group << max(in_flight, 1).bit_length() - 1
    tiles = max(wl.cdiv(m, rows) * wl.cdiv(n, columns), 1)
    spare = resident * target().processors // tiles
    stages = wl.cdiv(BYTES_AHEAD // resident, columns * depth * bits // BYTE_BITS)
    return {
        "TILE": (rows, columns, depth),
        "stages": min(max(stages, FEW_STAGES[0]), FEW_STAGES[1]) if few else None,
        "split": max(min(spare, k // (2 * depth), choosing.MAX_SPLIT), 1),
    }


@Shipped
def quantized_matmul(
    a: Any, packed: Any, scales: Any, out_dtype: Any = None, tile: tuple[int, int, int] | None = None
) -> Choice:
    """`a @ b` for f16 or bf16 `a`, given what `quantize(b)` returned."""
    check_tile(tile)
    left, words, factors = array(a, "a"), array(packed, "packed"), array(scales, "scales", floats=True)
    if left.format not in ("f16", "bf16"):
        raise ArgumentError(f"`a` holds {FORMATS[left.format].numpy}; convert it to float16 or bfloat16")
    groups, n, runs, bits = words.shape if len(words.shape) == 4 else (0, 0, 0, 0)
    group = runs * WORD_BITS
    if words.format != "i16" or bits not in BITS or group not in GROUPS or factors.shape != (groups, n):
        raise ArgumentError(
            f"`packed` holds {FORMATS[words.format].numpy} in the shape {words.shape}, and `scales` has the "
            f"shape {factors.shape}; pass the two arrays that one call of `quantize` returned"
        )
    if len(left.shape) != 2 or wl.cdiv(left.shape[1], group) != groups:
        raise ArgumentError(
            f"`a` has the shape {left.shape}; it must be [M, K], where K fills {groups} groups of {group}"
        )
    schedule = _schedule(left.shape[0], n, left.shape[1], group, bits)
    if tile and tile[2] not in range(group, group * SWIZZLE_ROWS + 1, group):
        raise ArgumentError(f"`tile` is {tile}; its depth must be from 1 to {SWIZZLE_ROWS} groups of {group}")
    constants = {"BITS": bits, "GROUP": group, "DTYPE": result_dtype(out_dtype, left.format)}
    arrays = {"a": a, "packed": packed, "scales": scales}
    return Choice(
        quantized_product, arrays | constants | schedule | ({"TILE": tile, "stages": None} if tile else {})
    )
