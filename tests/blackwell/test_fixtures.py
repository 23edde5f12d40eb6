"""Descriptors and layouts that other implementations agree on, held against the code generator and against
the simulator separately. The two share no table, so a value that both match was not merely copied across.
"""

import numpy as np
import pytest

from warploom import kernels
from warploom.hardware import tcgen05
from warploom.hardware.block_formats import BLOCK_FORMATS
from warploom.hardware.layout import offsets
from warploom.hardware.shared_layout import SwizzleAtom, byte_offset
from warploom.interpreter.ptx.block_scaled import decode_scaled
from warploom.interpreter.ptx.tcgen05 import accumulator_lanes, decode_mma, operand_chunks, transfer_cells

# MN x K, the bytes of an element and of a swizzle atom, whether MN is minor, the descriptor, its K step.
TILES = [
    ((128, 64), 2, 128, False, 0x4000404000000000, 2),
    ((64, 32), 2, 64, False, 0x8000402000000000, 2),
    ((128, 16), 2, 32, False, 0xC000401000000000, None),
    ((128, 64), 2, 16, False, 0x0000400800800000, 0x100),
    ((128, 64), 2, 128, True, 0x4000404002000000, 0x80),
    ((128, 64), 2, 64, True, 0x8000402001000000, 0x40),
    ((128, 64), 2, 32, True, 0xC000401000800000, 0x20),
    ((128, 128), 1, 128, True, 0x4000404000000000, 0x100),
]
SCALE_ATOM = 0x0000400800000000

# The kind, the dtypes, M, N, which operands have MN minor, and the descriptor.
PRODUCTS = [
    ("f16", ("f16", "f16", "f32"), 128, 256, (False, False), 0x08400010),
    ("f16", ("f16", "f16", "f32"), 64, 64, (False, False), 0x04100010),
    ("f16", ("bf16", "bf16", "f32"), 128, 256, (False, False), 0x08400490),
    ("f16", ("bf16", "bf16", "f32"), 128, 128, (False, True), 0x08210490),
    ("f16", ("bf16", "bf16", "f32"), 128, 128, (True, True), 0x08218490),
    ("f16", ("bf16", "bf16", "f32"), 256, 256, (False, False), 0x10400490),
    ("tf32", ("f32", "f32", "f32"), 128, 128, (False, False), 0x08200910),
    ("f8f6f4", ("f8E4M3FN", "f8E4M3FN", "f32"), 128, 256, (False, False), 0x08400010),
    ("f8f6f4", ("f8E4M3FN", "f8E5M2", "f32"), 128, 128, (False, True), 0x08210410),
    ("i8", ("i8", "i8", "i32"), 128, 256, (False, False), 0x084004A0),
]
PTX_NAMES = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2", "i8": "s8", "f32": "tf32"}

# The format, M, the first byte of the scales, and the descriptor. N is 256.
SCALED = [
    *(("mxfp8", 128, first, x) for first, x in enumerate((0x08C00000, 0x28C00010, 0x48C00020, 0x68C00030))),
    ("mxfp4", 128, 0, 0x08C00480),
    ("mxfp4", 128, 2, 0x48C004A0),
    ("nvfp4", 128, 0, 0x08400480),
    ("nvfp4", 256, 0, 0x10400480),
]


@pytest.mark.parametrize(("shape", "size", "width", "mn_minor", "descriptor", "step"), TILES)
def test_the_generator_describes_a_tile(shape, size, width, mn_minor, descriptor, step):
    swizzle_atom = SwizzleAtom(width, 0 if mn_minor else 1)
    assert tcgen05.shared_descriptor(shape, size, swizzle_atom, k_axis=1) == descriptor
    assert step is None or byte_offset((0, 32 // size), shape, size, swizzle_atom) // 16 == step


def test_the_generator_steps_through_boxes_and_describes_scales():
    steps = [byte_offset((0, k), (128, 128), 2, SwizzleAtom(128, 1)) // 16 for k in range(0, 128, 16)]
    assert steps == [0, 2, 4, 6, 0x400, 0x402, 0x404, 0x406]
    assert tcgen05.shared_descriptor((32, 16), 1, SwizzleAtom(16, 1), k_axis=1) == SCALE_ATOM


@pytest.mark.parametrize(("shape", "size", "width", "mn_minor", "descriptor", "step"), TILES)
def test_the_simulator_finds_each_chunk_where_tma_put_it(shape, size, width, mn_minor, descriptor, step):
    lines, length = (shape[1], shape[0] * size) if mn_minor else (shape[0], shape[1] * size)
    line, byte = np.arange(lines)[:, None], np.arange(0, length, 16)
    plain = byte // width * width * lines + line * width + byte % width
    image = plain ^ (plain >> 7 & width // 16 - 1) << 4
    count = shape[1] * size // 32
    for number, part in enumerate(np.split(image, count, axis=0 if mn_minor else 1)):
        found = operand_chunks(descriptor + number * (step or 0), shape[0], size, mn_minor)
        np.testing.assert_array_equal(found, part)


def test_the_simulator_ignores_an_unused_stride_but_not_the_version_bit():
    usual = operand_chunks(0x4000404000000000, 128, 2, False)
    np.testing.assert_array_equal(operand_chunks(0x4000404000010000, 128, 2, False), usual)
    assert operand_chunks(0x4000004000000000, 128, 2, False) is None
    assert operand_chunks(SCALE_ATOM, 32, 1, False)[:, 0].tolist() == list(range(0, 512, 16))


@pytest.mark.parametrize(("kind", "dtypes", "m", "n", "transposed", "descriptor"), PRODUCTS)
def test_each_side_knows_an_instruction(kind, dtypes, m, n, transposed, descriptor):
    assert tcgen05.instruction_descriptor(dtypes, m, n, transposed) == descriptor
    a, b = (PTX_NAMES.get(name, name) for name in dtypes[:2])
    total = "s32" if kind == "i8" else "f32"
    assert decode_mma(kind, descriptor, blocks=max(m // 128, 1)) == (m, n, a, b, total, *transposed)


@pytest.mark.parametrize(("name", "m", "first", "descriptor"), SCALED)
def test_each_side_knows_a_scaled_instruction(name, m, first, descriptor):
    format = BLOCK_FORMATS[name]
    assert tcgen05.scaled_descriptor(format, format, m, 256, first) == descriptor
    found = decode_scaled(format.kind, format.block, descriptor, blocks=m // 128)
    assert found == (m, 256, format.element, format.element, format.scale, first, first)


def test_the_simulator_knows_the_second_code_of_fp4_and_refuses_all_ones():
    assert decode_scaled("mxf8f6f4", 32, 0x08A01400, 1)[:4] == (128, 128, "float8_e4m3fn", "float4_e2m1fn")
    assert decode_mma("f16", 0xFFFFFFFF, 1) is decode_scaled("mxf4", 32, 0xFFFFFFFF, 1) is None


@pytest.mark.parametrize(("rows", "lanes"), [(128, {17: 17, 127: 127}), (64, {15: 15, 16: 32, 63: 111})])
def test_each_side_knows_the_lane_of_a_row(rows, lanes):
    assert {row: tcgen05.place_of_row(row, rows)[0] for row in lanes} == lanes
    assert {row: accumulator_lanes(rows)[row] for row in lanes} == lanes


@pytest.mark.parametrize(
    ("shape", "register", "thread", "cell"),
    [
        ("32x32b", 1, 21, (21, 1)),
        ("16x64b", 1, 7, (9, 3)),
        ("16x128b", 3, 6, (9, 6)),
        ("16x256b", 7, 6, (9, 13)),
    ],
)
def test_the_simulator_knows_the_cell_of_a_register(shape, register, thread, cell):
    assert tuple(table[register, thread] for table in transfer_cells(shape, 2)) == cell


@pytest.mark.parametrize(("m", "warps"), [(64, 4), (128, 4), (128, 8), (192, 12), (256, 8), (256, 16)])
def test_the_generator_gives_each_warp_what_its_loads_reach(m, warps):
    split = tcgen05.split(m, 16, warps)
    registers, threads, origins = (np.array(offsets(digits, 2)) for digits in split.layout.dimensions)
    for warp, index, t in np.ndindex(warps, len(registers), 32):
        (slab, i), (row, column) = divmod(index, 8), origins[warp] + registers[index] + threads[t]
        run, half = divmod(slab * split.row_groups + warp // 4, 2)
        lane = 32 * (warp % 4) + 16 * half + t // 4 + 8 * (i // 2 % 2)
        assert (*tcgen05.place_of_row(row, m), column) == (lane, run, 8 * (i // 4) + 2 * (t % 4) + i % 2)


def test_scales_are_laid_out_in_atoms_that_follow_each_other_along_k():
    scales = np.random.default_rng(0).integers(1, 256, (130, 6), np.uint8)
    atoms = kernels.lay_out_scales(scales).reshape(2, 2, 512)
    r, j = np.indices(scales.shape)
    np.testing.assert_array_equal(
        atoms[r // 128, j // 4, 16 * (r % 32) + 4 * (r % 128 // 32) + j % 4], scales
    )
    assert np.count_nonzero(atoms) == scales.size
