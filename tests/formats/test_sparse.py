"""2:4 sparsity."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom import kernels
from warploom.interpreter.elements import decompress

from ..support.graphs import THOROUGH
from ..support.kernels import run_on_gpu
from .cases import bf16, call, e4m3, exact, places, whole

BOTH = [False, pytest.param(True, marks=pytest.mark.gpu)]


def pruned(a):
    groups = np.pad(a.astype(float), [(0, 0), (0, -a.shape[1] % 4)]).reshape(len(a), -1, 4)
    np.put_along_axis(groups, np.argsort(-abs(groups), axis=2, kind="stable")[:, :, 2:], 0, axis=2)
    return groups.reshape(len(a), -1)[:, : a.shape[1]].astype(a.dtype)


def plainly(on_gpu, function, *arguments):
    return run_on_gpu(function, *arguments) if on_gpu else function(*arguments)


@pytest.mark.parametrize("on_gpu", BOTH)
def test_prune_and_compress(on_gpu):
    a = whole((40, 150), np.float16)
    a[:16, :4] = np.arange(16)[:, None] >> np.arange(4) & 1  # Every pattern of zeros.
    sparse = plainly(on_gpu, kernels.prune, a)
    assert_array_equal(sparse, pruned(a))
    values, positions = plainly(on_gpu, kernels.compress, sparse)
    assert_array_equal(decompress(values, positions)[:, :150], sparse)
    for group in range(4):
        assert ((positions >> 4 * group & 3) < (positions >> 4 * group + 2 & 3)).all()


@pytest.mark.parametrize("on_gpu", BOTH)
def test_the_first_crowded_group_is_named(on_gpu):
    a = np.zeros((40, 150), np.float16)
    a[35, 141:144], a[37, :4] = [1, np.nan, -2], 1
    with pytest.raises(wl.ArgumentError, match="row 35 has more than 2 non-zeros in columns 140 to 143"):
        plainly(on_gpu, kernels.compress, a)


def test_a_compiled_compress_fails_on_a_dense_matrix():
    a = np.ones((8, 16), np.float16)
    program = kernels.compress.compile(a)
    assert len(program(pruned(a))) == 2
    with pytest.raises(wl.CheckError, match="not 2:4 sparse"):
        program(a)


PRODUCTS = places(
    {
        "bf16": (bf16, "C", (72, 48, 144), (64, 64, 64), "sp.sync.aligned.m64n64k32"),
        "int8": (np.int8, "F", (80, 48, 160), (64, 32, 128), "sp.sync.aligned.m64n32k64"),
    },
    {
        "f32, spelled out": (np.float32, "C", (20, 12, 22), (16, 16, 16), "fma"),
        "large": (bf16, "F", (520, 264, 448), (128, 256, 64), "m64n256k32"),
        "two slabs": (np.float16, "C", (520, 264, 448), (256, 128, 128), "m64n128k32"),
        "shallow": (bf16, "F", (72, 48, 144), (64, 64, 32), "m64n64k32"),
        "fp8": (e4m3, "F", (528, 272, 448), (256, 128, 128), "m64n128k64"),
        "odd": (bf16, "C", (131, 77, 203), None, ".sp."),
        "one row": (bf16, "F", (1, 40, 1024), None, ".sp."),
    },
)


@pytest.mark.parametrize(("on_gpu", "dtype", "order", "shape", "tile", "instruction"), PRODUCTS)
def test_matmuls(on_gpu, dtype, order, shape, tile, instruction):
    m, n, k = shape
    a, b = pruned(whole((m, k), dtype)), whole((k, n), dtype, order, seed=1)
    keywords = {"out_dtype": np.float32, "tile": tile, "instruction": instruction}
    assert_array_equal(call(on_gpu, kernels.sparse_matmul, *kernels.compress(a), b, **keywords), exact(a, b))


@pytest.mark.parametrize("arch", ["sm_80", *(["sm_100a"] if THOROUGH else [])])
def test_targets_without_the_instruction(arch):
    a, b = pruned(whole((64, 128), bf16)), whole((128, 32), bf16, seed=1)
    found = call(False, kernels.sparse_matmul, *kernels.compress(a), b, out_dtype=np.float32, arch=arch)
    assert_array_equal(found, exact(a, b))


def test_parts_that_do_not_fit_are_refused():
    values, positions = np.zeros((8, 16), bf16), np.zeros((8, 2), np.uint16)
    with pytest.raises(wl.ArgumentError, match=r"`b` has 64 rows, so `values` must have the shape \(8, 32\)"):
        kernels.sparse_matmul(values, positions, np.zeros((64, 8), bf16))
    with pytest.raises(wl.ArgumentError, match="same numeric dtype"):
        kernels.sparse_matmul(values, positions, np.zeros((32, 8), np.float16))
    with pytest.raises(wl.ArgumentError, match="its K must be a multiple of 16"):
        kernels.sparse_matmul(values, positions, np.zeros((32, 8), bf16), tile=(64, 8, 24))


def test_loads_from_a_ring_are_fenced_before_its_slot_is_released():
    values, positions = kernels.compress(np.zeros((128, 256), np.float16))
    ptx = kernels.sparse_matmul.compile(values, positions, np.zeros((256, 256), np.float16)).ir("ptx")
    after_the_load = ptx[ptx.index("ld.shared.u16") :]
    assert after_the_load.index("fence.proxy.async") < after_the_load.index("mbarrier.arrive")


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(128, 256, 64), (256, 128, 64), (128, 256, 128)])
def test_a_busy_gpu_does_not_refill_a_slot_that_is_being_read(tile):
    a, b = pruned(whole((4096, 4096), np.float16)), whole((4096, 4096), np.float16)
    values, positions = run_on_gpu(kernels.compress, a)
    product = run_on_gpu(kernels.sparse_matmul, values, positions, b, out_dtype=np.float32, tile=tile)
    assert_array_equal(product, a.astype(np.float32) @ b.astype(np.float32))


def disordered(dtype, field, row=37, group=31):
    """Operands in which one group has the positions `field`."""
    values, positions = np.ones((64, 64), dtype), np.full((64, 8), 0x4444, np.uint16)
    positions[row, group // 4] ^= (4 ^ field) << group % 4 * 4
    return values, positions, whole((128, 32), dtype)


@pytest.mark.parametrize("field", [0b0001, 0b1010], ids=["falling", "equal"])
@pytest.mark.parametrize(("dtype", "arch"), [(bf16, "sm_90a"), (np.float32, "sm_90a"), (bf16, "sm_100a")])
def test_positions_that_do_not_increase_are_reported_at_every_level(dtype, arch, field):
    values, positions, b = disordered(dtype, field)
    program = kernels.sparse_matmul.compile(values, positions, b, arch=arch)
    for level in "tile", "async", "ptx":
        with pytest.raises(wl.CheckError, match="positions of a 2:4 sparse group must increase"):
            program.interpret(values, positions, b, level=level)


@pytest.mark.parametrize("on_gpu", BOTH)
@pytest.mark.parametrize(("dtype", "arch"), [(bf16, "sm_90a"), (e4m3, "sm_90a"), (np.int8, "sm_80")])
def test_the_kernel_itself_finds_the_one_value_that_is_out_of_order(dtype, arch, on_gpu):
    wide = np.int32 if dtype == np.int8 else np.float32
    program = kernels.sparse_matmul.compile(*disordered(dtype, 4), wide, arch=arch, trap=not on_gpu)

    def run(*operands):
        return run_on_gpu(program, *operands) if on_gpu else program.interpret(*operands, level="ptx")

    for row, group, field, kept in (37, 31, 0b0001, 0), (8, 0, 0, 1), (63, 10, 0b1111, 0), (2, 21, 0b1011, 1):
        values, positions, b = disordered(dtype, field, row, group)
        values[row, 2 * group + 1 - kept] = 0
        with pytest.raises(wl.CheckError, match=r"must increase.*from left to right"):
            run(values, positions, b)
        values[row, 2 * group + kept] = -0.0
        assert_array_equal(run(values, positions, b), exact(decompress(values, positions), b))
