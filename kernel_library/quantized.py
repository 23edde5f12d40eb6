"""Matmuls of 16-bit activations with 4- or 8-bit weights, which have one scale for each group along K.

The weights are the left operand of the MMA, which can come from registers, and the activations are a narrow
right operand. Each group is cut along K into equal slices, and a 16-bit word packs one weight from each
slice. Shifting and masking a tile of words then yields one slice of the operand, with every element already
in the thread that needs it. The MMAs take the unscaled integers, which is exact, and each group's partial
result is scaled in f32.

Users store the packed format, so it must never change. docs/kernels.md defines it.
"""

from numbers import Real
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware import tile_selection, wgmma
from ..hardware.dtypes import DTYPES
from ..hardware.shared_layout import SWIZZLE_ROWS
from .dense_matmul import result_dtype
from .dispatch import KernelChoice, LibraryFunction, array, check_tile, target

WORD_BITS, BYTE_BITS = 16, 8
BITS, GROUPS = (4, 8), (32, 64, 128, 256)
QUANTIZED_COLUMNS = 64  # The columns of `b` that each block of `quantize` handles.
SMALLEST_F16 = 2.0**-24

# For each dtype: the bit pattern of the smallest float whose last mantissa bit is worth 1, and the number of
# mantissa bits.
WHOLE_NUMBERS = {wl.f16: (0x6400, 10), wl.bf16: (0x4300, 7)}
# 4-bit integers are unpacked divided by 4, since the factor for whole integers would overflow bf16.
NIBBLE_PLACES = 2
NIBBLE_UNIT = 2.0**-NIBBLE_PLACES

# The most rows of `a` in a tile. The accumulator and one group's partial result then take 128 registers.
MOST_ROWS = 128
# The registers for the operands and partial results that one step keeps in flight, indexed by blocks per SM.
STEP_REGISTERS = {1: 192, 2: 128}
# The bytes of weights that an SM prefetches, and the fewest and most stages that hold them. More stages would
# only delay the first one.
BYTES_AHEAD, FEW_STAGES = 48 * 1024, (2, 4)


@wl.kernel
def pack(b: Any, BITS: wl.Const, GROUP: wl.Const) -> Any:
    (K, N), top, words = b.shape, 2 ** (BITS - 1) - 1, GROUP * BITS // WORD_BITS
    packed = wl.empty((wl.cdiv(K, GROUP), N, words), wl.i16)
    scales = wl.empty(packed.shape[:2], b.dtype if b.dtype in WHOLE_NUMBERS else wl.f32)

    for g, j in wl.grid(scales.shape, step=(1, QUANTIZED_COLUMNS)):
        slices = [
            b.load((g * GROUP + k, j), (words, QUANTIZED_COLUMNS)).astype(wl.f32)
            for k in range(0, GROUP, words)
        ]
        largest = max(wl.abs(x).max(axis=0) for x in slices)
        scale = (largest / top).astype(scales.dtype).astype(wl.f32)
        if scales.dtype is wl.f16:  # A subnormal scale may have been rounded far down.
            scale = wl.where(scale * (top + 0.5) < largest, scale + SMALLEST_F16, scale)
        word = wl.zeros((words, QUANTIZED_COLUMNS), wl.i32)
        for place, x in enumerate(slices):
            integers = wl.clip(wl.round(x / scale).astype(wl.i32), -top, top)  # NaN, as from 0 / 0, gives 0.
            word |= (integers & 2**BITS - 1) << BITS * place
        packed[g].store((j, 0), word.T)
        scales[g].store(j, scale)
    return packed.reshape(*scales.shape, GROUP // WORD_BITS, BITS), scales


def _from_byte(byte: Any, dtype: Any) -> list[Any]:
    """Convert the low byte of each word to a float. Writing it into a mantissa is cheaper than a `cvt`."""
    base, mantissa = WHOLE_NUMBERS[dtype]
    if mantissa >= BYTE_BITS:  # Flipping the sign bit adds 128.
        return [(byte & 0xFF ^ base + 0x80).bitcast(dtype) - (2**mantissa + 0x80)]
    # The sign bit falls in the exponent, where it doubles 2^mantissa.
    return [(byte & 0x7F | base).bitcast(dtype) - (byte & 0x80 | base).bitcast(dtype)]


def _from_nibbles(byte: Any, dtype: Any) -> list[Any]:
    """Convert the two 4-bit integers in the low byte to floats, times `NIBBLE_UNIT`, without any shift."""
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

    # There are so few activations that sharing them does not pay for keeping two blocks in step.
    for j, i in wl.grid(N, M, step=(BN, BM), cluster=1):
        acc = wl.zeros((BN, BM), wl.f32)
        for g in range(0, groups, BK // GROUP):
            # TMA prefetches the scales only if they are loaded as whole swizzle atoms.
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


@LibraryFunction
def quantize(b: Any, bits: int = 4, group: int = 128) -> KernelChoice:
    """Quantize a [K, N] matrix, and return `(packed, scales)` for `quantized_matmul`.

    The weights become integers of 4 or 8 `bits`. Each `group` of 32, 64, 128 or 256 weights along K shares
    one scale.
    """
    shape = array(b, "b", floats=True).shape
    if len(shape) != 2:
        raise ArgumentError(f"`b` has the shape {shape}; it must be [K, N]")
    for name, value, choices in (("bits", bits, BITS), ("group", group, GROUPS)):
        if not isinstance(value, Real) or value not in choices:
            raise ArgumentError(f"`{name}` is {value!r}; give one of {', '.join(map(str, choices))}")
    return KernelChoice(pack, {"b": b, "BITS": int(bits), "GROUP": int(group), "exact": True})


def _schedule(m: int, n: int, k: int, group: int, bits: int) -> dict[str, Any]:
    """Choose the tile, the stages and the split-K factor, so that every SM has weights to read."""
    rows = min(wl.cdiv(max(m, 1), wgmma.COLUMN_STEP) * wgmma.COLUMN_STEP, MOST_ROWS)
    few = "wgmma" in target().features and rows <= MOST_ROWS // 2
    # Two small blocks on one SM hide each other's latency. But each copies its own tile of `a`, and TMA is
    # slow on rows that are out of bounds.
    resident = 2 if few and m == rows <= MOST_ROWS // 4 else 1
    columns = wgmma.ROWS if n <= wgmma.ROWS else 2 * wgmma.ROWS // resident
    in_flight = min(STEP_REGISTERS[resident] // (group // 4 + rows), wl.cdiv(k, group), SWIZZLE_ROWS)
    if target().multiplies_by_warp and rows > MOST_ROWS // 4:  # `a` passes through registers too.
        rows, in_flight = min(rows, MOST_ROWS // 2), 1
    k_size = group << max(in_flight, 1).bit_length() - 1
    tiles = max(wl.cdiv(m, rows) * wl.cdiv(n, columns), 1)
    spare = resident * target().processors // tiles
    stages = wl.cdiv(BYTES_AHEAD // resident, columns * k_size * bits // BYTE_BITS)
    return {
        "TILE": (rows, columns, k_size),
        "stages": min(max(stages, FEW_STAGES[0]), FEW_STAGES[1]) if few else None,
        "split": max(min(spare, k // (2 * k_size), tile_selection.MAX_SPLIT), 1),
    }


@LibraryFunction
def quantized_matmul(
    a: Any, packed: Any, scales: Any, out_dtype: Any = None, tile: tuple[int, int, int] | None = None
) -> KernelChoice:
    """Compute `a @ b` for an f16 or bf16 matrix `a`, where `packed, scales = quantize(b)`."""
    check_tile(tile)
    left, words, factors = array(a, "a"), array(packed, "packed"), array(scales, "scales", floats=True)
    if left.format not in ("f16", "bf16"):
        raise ArgumentError(f"`a` holds {DTYPES[left.format].numpy}; convert it to float16 or bfloat16")
    groups, n, runs, bits = words.shape if len(words.shape) == 4 else (0, 0, 0, 0)
    group = runs * WORD_BITS
    if words.format != "i16" or bits not in BITS or group not in GROUPS or factors.shape != (groups, n):
        raise ArgumentError(
            f"`packed` holds {DTYPES[words.format].numpy} in the shape {words.shape}, and `scales` has the "
            f"shape {factors.shape}; pass the two arrays that one call of `quantize` returned"
        )
    if len(left.shape) != 2 or wl.cdiv(left.shape[1], group) != groups:
        raise ArgumentError(
            f"`a` has the shape {left.shape}; it must be [M, K], where K fills {groups} groups of {group}"
        )
    schedule = _schedule(left.shape[0], n, left.shape[1], group, bits)
    if tile and tile[2] not in range(group, group * SWIZZLE_ROWS + 1, group):
        raise ArgumentError(f"`tile` is {tile}; its K must be from 1 to {SWIZZLE_ROWS} groups of {group}")
    constants = {"BITS": bits, "GROUP": group, "DTYPE": result_dtype(out_dtype, left.format)}
    arrays = {"a": a, "packed": packed, "scales": scales}
    return KernelChoice(
        quantized_product, arrays | constants | schedule | ({"TILE": tile, "stages": None} if tile else {})
    )
