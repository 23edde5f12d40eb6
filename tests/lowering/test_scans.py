"""Scans, and slices of one position, under layouts of every kind."""

import random
import re

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.tile.functions import COMBINERS, FUNCTIONS
from warploom.hardware import wgmma
from warploom.hardware.dtypes import DTYPES
from warploom.hardware.layout import Digit, Layout, blocked
from warploom.interpreter import elements

from ..support.kernels import interpret_everywhere, run_on_cpu, run_on_gpu
from ..support.ptxas import assemble
from .running import DEVICES, dtype, reg


def random_layout(rng):
    """Digits dealt to the axes in any order, and a shape that they cover with or without padding."""
    rank, digits = rng.randint(1, 3), []
    warps = rng.choice([[], [2], [3], [2, 2], [3, 2], [4]])
    for kind, extents in enumerate(([rng.choice([1, 2, 3]) for _ in range(3)], [2] * 5, warps)):
        digits += [(kind, extent, rng.choice([*range(rank)] * 4 + [None] * bool(kind))) for extent in extents]
    covered, dimensions = [1] * rank, ([], [], [])
    for kind, extent, axis in rng.sample(digits, len(digits)):
        dimensions[kind].append(Digit(extent) if axis is None else Digit(extent, axis, covered[axis]))
        if axis is not None:
            covered[axis] *= extent
    shape = tuple(rng.choice([extent, rng.randint(1, extent)]) for extent in covered)
    return shape, Layout(*(rng.sample(digits, len(digits)) for digits in dimensions))


def scanning(shape, layout, format, function, axis, at, part):
    view = f"!tile.view<{'?x' * len(shape)}{format}>"
    window = f"[{', '.join(['%c0'] * len(shape))}] axes {list(range(len(shape)))}"
    return f"""func.func @main(%x: {view}, %y: {view}, %z: {view}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      host.launch "scan" blocks %c1 warps {layout.warps}
          attributes {{schedule = #schedule.launch<managed>}} {{
        %t = tile.load %x{window} : {reg(shape, format, layout)}
        %s = tile.scan {function} %t axis {axis} : {reg(shape, format, layout)}
        %p = tile.slice %s at {list(at)} : !tile.reg<{"x".join(map(str, part))}x{format}>
        tile.store %s, %y{window}
        tile.store %p, %z{window}
      }}
      func.return
    }}"""


def check(shape, layout, format, function, axis, at, part, device, **options):
    """The numbers are such that no order of folding rounds."""
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], shape) if function == "mul" else rng.integers(-9, 9, shape)
    if function in ("min", "max", "minnum", "maxnum"):
        x = np.clip(x.cumsum(axis), -120, 120)
    x = x > 5 if format == "i1" else (x << 29 * (format == "i64")).astype(dtype(format))
    y, z = np.zeros_like(x), np.zeros(part, x.dtype)
    program = wl.compile(scanning(shape, layout, format, function, axis, at, part), **options)
    if device == "gpu":
        run_on_gpu(program, x, y, z)
    else:
        interpret_everywhere(program, [x, y, z], ("async", "ptx"))
    expected = elements.scan(function, x, axis)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(z, expected[tuple(slice(a, a + n) for a, n in zip(at, part))])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(30))
def test_any_layout_dtype_and_combiner(seed, device):
    rng = random.Random(seed)
    shape, layout = random_layout(rng)
    format = rng.choice(["f32", "f64", "bf16", "f16", "i64", "i32", "ui16", "i8", "i1"])
    function = rng.choice([x for x in COMBINERS if DTYPES[format].kind in FUNCTIONS[x].kinds] + ["add"] * 3)
    function = "xor" if (format, function) == ("i1", "add") else function
    part = [rng.choice([1, 1, extent, rng.randint(1, extent)]) for extent in shape]
    at = [rng.randint(0, whole - extent) for whole, extent in zip(shape, part)]
    check(shape, layout, format, function, rng.randrange(len(shape)), at, part, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("axis", [0, 1])
def test_an_accumulator_is_scanned_where_it_lies(axis, device):
    check((128, 16), wgmma.split(128, 16, 4).layout, "f32", "add", axis, (127, 0), (1, 16), device)


@pytest.mark.parametrize("device", DEVICES)
def test_warps_interleaved_along_the_axis(device):
    layout = Layout([Digit(32, 0, 4)], [Digit(32, 1, 1)], [Digit(4, 0, 1)])
    check((128, 32), layout, "i32", "add", 0, (127, 0), (1, 32), device)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
def test_other_targets(arch):
    check((700,), blocked((700,), 4, 0, 4), "i64", "add", 0, (699,), (1,), "simulator", arch=arch)


@wl.kernel
def running_sums(x, y, BLOCK: wl.Const = 4096):
    for (i,) in wl.grid(x.shape[:1], step=(1,)):
        carry = wl.zeros((1, 1), wl.f32)
        for j in range(0, x.shape[1], BLOCK):
            sums = x.load((i, j), (1, BLOCK)).cumsum(1) + carry
            y.store((i, j), sums)
            carry = sums[:, -1:]


@pytest.mark.parametrize("run", [run_on_cpu, pytest.param(run_on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("block", [4096, 1000])
def test_a_long_row_is_scanned_tile_by_tile_and_repeats_bit_for_bit(block, run):
    x = np.random.default_rng(0).random((2, 9000), np.float32)
    first, second = np.zeros((2, *x.shape), np.float32)
    for y in (first, second):
        run(running_sums, x, y, BLOCK=block)
    np.testing.assert_allclose(first, x.cumsum(1, np.float64), rtol=1e-6)
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("format", ["f32", "bf16"])
def test_a_tile_takes_two_barriers_and_whole_vectors(format):
    x = np.zeros((2, 8192), dtype(format))
    ptx = running_sums.compile(x, x.copy()).ptx
    assemble(ptx)
    (ptx,) = [kernel for kernel in ptx.split(".entry") if ".v4" in kernel]  # The variant for aligned rows.
    assert len(re.findall(r"\bbar(rier)?\.sync", ptx)) == 2
    assert len(re.findall(r"\b(ld|st)\.shared", ptx)) == 4
    assert set(re.findall(r"\b(?:ld|st)\.global\S*?(\.v\d\.b\d+|\.b\d+) ", ptx)) == {".v4.b32"}
