"""Products of fp8, int8, tf32, f32 and f64."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom import kernels

from ..support.graphs import PLACES, agree, normal
from ..support.kernels import LEVELS, run_on_gpu
from .cases import call, e4m3, e5m2, exact, places, whole

f32, i8 = np.float32, np.int8

# The operands' formats, their orders in memory, the tile, and what must do the work.
PRODUCTS = places(
    {
        "mixed fp8 in pieces": (e4m3, e5m2, "CF", (256, 128, 128), "m64n128k32.f32.e4m3.e5m2"),
        "int8 of an odd width, both turned": (i8, i8, "FC", (64, 40, 32), "m64n8k32.s32.s8.s8"),
        "tf32, turned": (f32, f32, "CC", (64, 64, 32), "m64n64k8.f32.tf32.tf32"),
        "f64": (float, float, "CF", (64, 64, 4), "fma.rn.f64"),
    },
    {
        "int8": (i8, i8, "CF", (128, 256, 128), "m64n256k32.s32.s8.s8"),
        "int8, turned": (i8, i8, "CC", (128, 256, 128), "s32.s8.s8"),
        "uint8": (np.uint8, np.uint8, "CF", None, "s32.u8.u8"),
        "fp8, turned": (e5m2, e5m2, "CC", (128, 128, 128), "e5m2.e5m2"),
        "fp8 in columns": (e4m3, e4m3, "CF", (128, 256, 128), "m64n128k32"),
        "fp8, deep": (e4m3, e4m3, "CF", (128, 128, 256), "e4m3.e4m3"),
        "fp8, padded": (e4m3, e4m3, "FF", (100, 20, 48), "e4m3.e4m3"),
        "tf32": (f32, f32, "CF", (128, 256, 32), "m64n256k8"),
        "f32": (f32, f32, "CC", (128, 128, 16), "fma.rn.f32"),
    },
)


@pytest.mark.parametrize(("on_gpu", "left", "right", "orders", "tile", "instruction"), PRODUCTS)
def test_matmuls(on_gpu, left, right, orders, tile, instruction):
    a, b = whole((80, 176), left, orders[0]), whole((176, 144), right, orders[1], seed=1)
    keywords = {"tile": tile, "split": 1, "tf32": left is f32 and "fma" not in instruction}
    keywords["out_dtype"] = f32 if left in (e4m3, e5m2) else None
    assert_array_equal(call(on_gpu, kernels.matmul, a, b, instruction=instruction, **keywords), exact(a, b))


def matmul_text(left, right, result):
    a, b, c = f"tensor<64x160x{left}>", f"tensor<160x72x{right}>", f"tensor<64x72x{result}>"
    return f"""func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %d = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      func.return %d : {c}
    }}"""


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("names", "dtypes", "instruction"),
    [
        (("f8E4M3FN", "f8E5M2", "f32"), (e4m3, e5m2, f32), "k32.f32.e"),
        (("i8", "i8", "i32"), (i8, i8, np.int32), "s32.s8.s8"),
    ],
)
def test_graphs_use_the_tensor_cores(place, names, dtypes, instruction):
    arrays = [whole(shape, dtype) for shape, dtype in zip([(64, 160), (160, 72), (64, 72)], dtypes)]
    agree(matmul_text(*names), *arrays, place=place, tolerance=1e-9)
    assert instruction in wl.compile(matmul_text(*names)).ptx


def test_exact_sums_fp8_in_f32():
    ptx = wl.compile(matmul_text("f8E4M3FN", "f8E4M3FN", "f32"), exact=True).ptx
    assert "f32.f16.f16" in ptx
    assert "f32.e4m3" not in ptx


def test_tf32_survives_in_the_text_and_means_one_thing():
    a, b, c = (
        np.eye(64, 160, dtype=f32),
        np.full((160, 72), 1 + 2**-10 + 2**-11, f32),
        np.zeros((64, 72), f32),
    )
    program = wl.compile(wl.compile(matmul_text("f32", "f32", "f32"), tf32=True).ir("tile"))
    for level in LEVELS:
        assert (program.interpret(a, b, c, level=level) == 1 + 2**-10).all()


@pytest.mark.gpu
def test_long_fp8_accumulators_stay_accurate():
    a, b = (abs(x).astype(e4m3) for x in normal((256, 16384), (256, 16384)))
    found, wanted = run_on_gpu(kernels.matmul, a, b.T, out_dtype=f32, split=1), exact(a, b.T)
    assert np.abs(found / wanted - 1).max() < 1e-3


@wl.kernel
def quantising(a, b, c, DTYPE: wl.Const):
    for _ in wl.grid(1):
        c.store((0, 0), a.load((0, 0), (64, 64)).astype(DTYPE) @ b.load((0, 0), (64, 32)).astype(DTYPE))


@pytest.mark.parametrize(("on_gpu", "dtype"), places({"fp8": (wl.f8e4m3,)}, {"int8": (wl.i8,)}))
def test_computed_operands(on_gpu, dtype):
    a, b, c = whole((64, 64), f32), whole((64, 32), f32, seed=1), np.zeros((64, 32), f32)
    call(on_gpu, quantising, a, b, c, DTYPE=dtype, instruction="m64n32k32")
    assert_array_equal(c, a @ b)
