"""f32 matmuls on the bf16 tensor cores are as accurate as those on multiply-adds."""

import functools
from itertools import pairwise

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import host, tile
from warploom.passes.graph.scheduling import peaks

from ..support.graphs import run, tiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIDE = 256
PLACES = ["tile", pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def product(k=SIDE):
    return wl.trace(lambda a, b: a @ b, *(wl.TensorSpec(x, np.float32) for x in [(SIDE, k), (k, SIDE)]))


def operand_dtypes(source, **options):
    matmuls = (op for op in tiled(source, **options).walk() if isinstance(op, tile.MatmulOp))
    return {tile.dtype_of(op.left.type).name for op in matmuls}


def normal(*shapes):
    return [np.random.default_rng(k).standard_normal(x, np.float32) for k, x in enumerate(shapes)]


def error(found, a, b):
    truth = a.astype(np.float64) @ b.astype(np.float64)
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def test_the_tensor_cores_are_used_unless_the_program_is_exact():
    assert operand_dtypes(product()) == {"bf16"}
    assert operand_dtypes(product(), exact=True) == {"f32"}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("sizes", [(1, 1), (1e-37, 1e30), (1e-3, 5e37), (1e-18, 1e-18)])
def test_every_magnitude_keeps_its_bits(sizes, place):
    a, b = (x * np.float32(size) for x, size in zip(normal((SIDE, SIDE), (SIDE, SIDE)), sizes))
    assert error(run(product(), [a, b], place)[0], a, b) <= 1.5 * error(a @ b, a, b)


@pytest.mark.parametrize("place", PLACES)
def test_infinities_and_exact_products_are_kept(place):
    (a,), b = normal((SIDE, SIDE)), np.eye(SIDE, dtype=np.float32)
    np.testing.assert_array_equal(run(product(), [a, b], place)[0], a)
    a, b = np.ones_like(a), np.full_like(a, 3)
    a[0, 0], b[0, 1], b[1, 2], a[3, 3] = np.inf, -np.inf, np.inf, np.nan
    np.testing.assert_array_equal(run(product(), [a, b], place)[0], a @ b)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("side", "dtype", "copies"), [(0, "bfloat16", 1), (1, "float16", 2), (1, "int8", 1)])
def test_a_narrow_operand_has_fewer_parts(side, dtype, copies, place):
    operands = normal((SIDE, 2 * SIDE), (2 * SIDE, SIDE))
    operands[side] = (operands[side] * 20).astype(dtype)
    source = wl.trace(lambda a, b: a.astype(np.float32) @ b.astype(np.float32), *operands)
    assert operand_dtypes(source) == {"bf16"}
    stored = (op.result.type for op in tiled(source).walk() if isinstance(op, host.AllocOp))
    assert sum(x.rank == 3 for x in stored) == copies
    a, b = (x.astype(np.float32) for x in operands)
    assert error(run(source, operands, place)[0], a, b) <= 1.5 * error(a @ b, a, b)


@pytest.mark.gpu
def test_a_long_sum_of_one_sign_does_not_drift():
    a, b = (abs(x) for x in normal((2048, 8192), (8192, 2048)))
    source = wl.trace(lambda a, b: a @ b, a, b)
    assert operand_dtypes(source) == {"bf16"}
    emulated, plain = (run(source, [a, b], "gpu", exact=x)[0] for x in (False, True))
    assert error(emulated, a, b) <= error(plain, a, b)


def test_fused_work_on_odd_shapes_at_the_last_level():
    a, b, bias = normal((130, 250), (250, 250), (250,))
    source = wl.trace(lambda a, b, bias: np.maximum((a + 1) @ b.T + bias, 0), a, b, bias)
    assert operand_dtypes(source) == {"bf16"}
    np.testing.assert_allclose(
        run(source, [a, b, bias], "ptx")[0], np.maximum((a + 1) @ b.T + bias, 0), atol=1e-4
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "function", [np.matmul, lambda a, b: np.maximum(a @ b - 1, 0)], ids=["plain", "relu"]
)
def test_the_parts_hold_one_piece_of_k_at_a_time_if_memory_is_short(function, place, monkeypatch):
    monkeypatch.setattr(peaks, "PRICE", 100)
    monkeypatch.setattr(peaks, "_TURNS", (2,))
    a, b = normal((SIDE, 1000), (1000, SIDE))
    source = wl.trace(function, a, b)
    stored = [op.result.type.shape for op in tiled(source).walk() if isinstance(op, host.AllocOp)]
    assert (3, SIDE, 512) in stored and max(map(max, stored)) == 512
    np.testing.assert_allclose(run(source, [a, b], place)[0], function(a, b), atol=2e-4)


def test_the_turns_copies_are_not_all_made_at_the_start():
    source = wl.trace(np.matmul, *[wl.TensorSpec((4096, 4096), np.float32)] * 2)
    grids = [op for op in tiled(source).walk() if isinstance(op, tile.GridOp)]
    multiplies = [any(isinstance(op, tile.MatmulOp) for op in grid.walk()) for grid in grids]
    assert sum(multiplies) > 2 and not any(map(min, pairwise(multiplies)))
