"""Hand-written kernels that move data through each kind of access, under many layouts and strides."""

import numpy as np
import pytest

from warploom.errors import CheckError
from warploom.hardware import wgmma
from warploom.hardware.layout import Digit, blocked
from warploom.interpreter import elements
from warploom.lowering.printer import print_module

from ..support.ptxas import assemble
from .running import DEVICES, dtype, lowered, module_text, reg, run

on_each_device = pytest.mark.parametrize("device", DEVICES)


def numbered(shape, format):
    """Small whole numbers that every dtype holds, in no pattern."""
    return np.random.default_rng(1).integers(0, 9, shape).astype(np.float32).astype(dtype(format))


def constants(**values):
    return "\n".join(f"%{name} = arith.constant {value} : index" for name, value in values.items())


def padded(array, at, shape, fill=0):
    """The window of an array that may hang over its edges."""
    wide = np.pad(array.astype(float), [(100, 300)] * array.ndim, constant_values=fill)
    return wide[tuple(slice(100 + x, 100 + x + extent) for x, extent in zip(at, shape))]


LAYOUTS = {
    "rows": ((16, 64), blocked((16, 64), 4, 1, 8)),
    "columns": ((64, 12), blocked((64, 12), 4, 0, 4)),
    "padding": ((5, 44), blocked((5, 44), 3, 1, 8)),
    "replicas": ((2, 8), blocked((2, 8), 2, 1, 2)),
    "fragments": ((64, 24), wgmma.split(64, 24, 4).layout),
}


@on_each_device
@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(
    ("layout", "format"),
    [
        ("rows", "bf16"),
        ("columns", "f32"),
        ("padding", "i8"),
        ("replicas", "f64"),
        ("fragments", "f16"),
        ("rows", "i1"),
    ],
)
def test_windows_stop_at_every_edge(layout, format, dense, device):
    shape, layout = LAYOUTS[layout]
    view, tile = f"!tile.view<?x?x{format}>", reg(shape, format, layout)
    claim = "unit 1 align 16" if dense else f"align {dtype(format).itemsize}"
    body = f"""{constants(c16=16)}
        %j = arith.muli %sixteens, %c16 : index
        %fill = tile.convert %c1 : {format}
        %x = tile.load %from[%i, %j] axes [0, 1] fill %fill : {tile}
        tile.store %x, %seen[%c0, %c0] axes [0, 1]
        tile.store %x, %to[%i, %j] axes [0, 1]"""
    arguments = f"%a: {view}, %b: {view}, %seen: {view}, %i: index, %sixteens: index"
    plan = f"%from = tile.assume %a {claim} : {view}\n%to = tile.assume %b {claim} : {view}"
    module = lowered(module_text(arguments, body, warps=layout.warps, plan=plan))
    for i, j in [(0, 0), (-1, -16), (19, 32), (2**40, 0)]:
        source, target = numbered((20, 48), format), np.zeros((20, 48), dtype(format))
        if not dense:
            source, target = numbered((96, 20), format)[::-2].T, np.zeros((20, 96), dtype(format))[:, ::2]
        seen = np.zeros((shape[0] + 1, shape[1] + 1), dtype(format))
        run(module, [source, target, seen, i, j // 16], device)
        want = padded(source, (min(i, 99), j), shape, fill=1)
        np.testing.assert_array_equal(seen.astype(float), np.pad(want, [(0, 1), (0, 1)]))
        rows, columns = np.indices(source.shape)
        inside = (i <= rows) & (rows < i + shape[0]) & (j <= columns) & (columns < j + shape[1])
        np.testing.assert_array_equal(target.astype(float), source.astype(float) * inside)


@pytest.mark.parametrize("format", ["f16", "bf16", "f8E5M2", "i8", "f64"])
def test_a_load_that_is_known_to_be_outside_is_its_fill(format):
    layout = "reg = [4:d0*1], lane = [32:all], warp = []"
    body = f"""%x = tile.load %a[%c0] axes [0] : {reg([4], format, layout)}
        %y = tile.convert %x : {reg([4], "f32", layout)}
        tile.store %y, %b[%c0] axes [0]"""
    module = lowered(module_text(f"%a: !tile.view<2x{format}>, %b: !tile.view<4xf32>", body, warps=1))
    run(module, [np.ones(2, dtype(format)), b := np.full(4, 9, np.float32)], "simulator")
    assert b.tolist() == [1, 1, 0, 0]


FRAGMENTS = wgmma.split(64, 64, 4).layout
ARRANGEMENTS = ["", *(f", panels {width} along {axis}" for width in (16, 32, 64, 128) for axis in (0, 1))]


@on_each_device
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_shared_tiles_agree_between_copies_matrices_and_vectors(arrangement, device):
    view, shared = "!tile.view<?x?xbf16>", f"!tile.shared<64x64xbf16{arrangement}>"
    fragments, vectors = (reg((64, 64), "bf16", x) for x in (FRAGMENTS, blocked((64, 64), 4, 1, 8)))
    body = f"""%first = tile.alloc "first" offset 0 : {shared}
        %second = tile.alloc "second" offset 8192 : {shared}
        tile.fetch %a[%c1, %c0] axes [0, 1] into %first
        warp.sync role
        %x = tile.read %first[%c0, %c0] : {fragments}
        %y = tile.read %first[%c0, %c0] : {vectors}
        tile.store %x, %b[%c0, %c0] axes [0, 1]
        tile.write %x, %second[%c0, %c0]
        warp.sync role
        tile.flush %second into %c[%c0, %c0] axes [0, 1]
        tile.write %y, %first[%c0, %c0]
        warp.sync role
        tile.flush %first into %d[%c0, %c0] axes [1, 0]"""
    module = lowered(module_text(", ".join(f"%{x}: {view}" for x in "abcd"), body, warps=4))
    a, (b, c, d) = numbered((60, 61), "bf16"), (np.ones((63, 63), dtype("bf16")) for _ in range(3))
    run(module, [a, b, c, d], device)
    for got in (b, c, d.T):
        np.testing.assert_array_equal(got.astype(float), padded(a, (1, 0), (63, 63)))
    suffix = ".x4.trans.shared" if arrangement.endswith("0") else ".x4.shared"
    assert print_module(module).count(suffix) == 2 * 4


@on_each_device
@pytest.mark.parametrize(
    ("m", "n", "warps", "left", "right"),
    [
        (64, 64, 4, "128 along 1", "128 along 1"),
        (256, 48, 8, "128 along 0", "32 along 1"),
        (64, 128, 8, "64 along 1", "128 along 0"),
        (64, 64, 8, "32 along 0", "64 along 1"),
        (128, 24, 4, "16 along 0", "16 along 1"),
        (128, 8, 8, "16 along 1", "16 along 0"),
        (128, 40, 4, None, "64 along 0"),
    ],
)
def test_matmuls_of_every_arrangement(m, n, warps, left, right, device):
    split = wgmma.split(m, n, warps)
    total = reg((m, n), "f32", split.layout)
    if left:
        operand = f"""%a_tile = tile.alloc "a" offset 16384 : !tile.shared<{m}x64xf16, panels {left}>
            tile.fetch %a[%c0, %c0] axes [0, 1] into %a_tile
            %left = mma.descriptor %a_tile : !mma.descriptor<{m}x64xf16>"""
    else:
        operand = (
            f"%left = tile.load %a[%c0, %c0] axes [0, 1] : {reg((m, 64), 'f16', split.left_operand(64))}"
        )
    body = f"""{operand}
        %b_tile = tile.alloc "b" offset 0 : !tile.shared<64x{n}xf16, panels {right}>
        tile.fetch %b[%c0, %c0] axes [0, 1] into %b_tile
        %right = mma.descriptor %b_tile : !mma.descriptor<64x{n}xf16>
        %one = arith.constant 1.0 : f32
        %ones = tile.splat %one : {total}
        async_copy.fence
        warp.sync role
        mma.fence
        %once = mma.wgmma %left, %right plus %ones : {total}
        %twice = mma.wgmma %left, %right plus %once : {total}
        mma.commit
        mma.wait pending 0
        tile.store %twice, %c[%c0, %c0] axes [0, 1]"""
    arguments = f"%a: !tile.view<{m}x64xf16>, %b: !tile.view<64x{n}xf16>, %c: !tile.view<{m}x{n}xf32>"
    module = lowered(module_text(arguments, body, warps=warps))
    a, b, c = numbered((m, 64), "f16"), numbered((n, 64), "f16").T, np.zeros((m, n), np.float32)
    run(module, [a, b, c], device)
    np.testing.assert_array_equal(c, 1 + 2 * a.astype(float) @ b.astype(float))
    if device == "simulator":
        assemble(print_module(module))


@on_each_device
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("layout", "format", "function"),
    [
        ("rows", "f32", "add"),
        ("columns", "bf16", "max"),
        ("padding", "i64", "min"),
        ("padding", "f64", "maxnum"),
        ("replicas", "i1", "and"),
        ("fragments", "ui8", "xor"),
    ],
)
def test_reductions_leave_out_padding(layout, format, function, axis, device):
    shape, layout = LAYOUTS[layout]
    kept = next((digit for digit in layout.warp if digit.axis == axis), Digit(1, axis, 1))
    folded = (kept.extent, shape[1]) if axis == 0 else (shape[0], kept.extent)
    body = f"""%x = tile.load %a[%c0, %c0] axes [0, 1] : {reg(shape, format, layout)}
        %y = tile.reduce {function} %x axis {axis} groups {kept.extent} every {kept.stride}
            : {reg(folded, format, layout.reduced(axis, kept))}
        tile.store %y, %b[%c0, %c0] axes [0, 1]"""
    module = lowered(
        module_text(f"%a: !tile.view<?x?x{format}>, %b: !tile.view<?x?x{format}>", body, warps=layout.warps)
    )
    a, b = numbered(shape, format), np.zeros(folded, dtype(format))
    a = a + 1 if function == "min" else -1 - a if function == "maxnum" else a
    run(module, [a, b], device)
    np.testing.assert_array_equal(*(elements.reduce(function, x, axis).astype(float) for x in (b, a)))


def test_an_accumulator_stored_element_by_element_is_not_read_before_its_wait():
    total, halves = (reg((64, 16), format, wgmma.split(64, 16, 4).layout) for format in ("f32", "f16"))
    body = f"""%a = tile.alloc "a" offset 0 : !tile.shared<64x16xf16, panels 32 along 1>
        %b = tile.alloc "b" offset 2048 : !tile.shared<16x16xf16, panels 32 along 1>
        %left = mma.descriptor %a : !mma.descriptor<64x16xf16>
        %right = mma.descriptor %b : !mma.descriptor<16x16xf16>
        scf.for %i = %c0 to %n step %c1 {{
          mma.fence
          %sum = mma.wgmma %left, %right : {total}
          mma.commit
          mma.wait pending 0
          %narrow = tile.convert %sum : {halves}
          tile.store %narrow, %c[%i, %c0] axes [0, 1]
        }}"""
    assert assemble(print_module(lowered(module_text("%c: !tile.view<?x16xf16>, %n: index", body, warps=4))))


RUNS = "reg = [4:d0*1], lane = [32:d0*4], warp = [2:d0*128]"


def indexed_module(format, lines):
    """%at counts from 256 times the block's number, and %mask says where it is below %n."""
    view = f"!tile.view<?x{format}>"
    body = f"""%iota = tile.iota 0 : {reg([256], "i32", RUNS)}
        %size = arith.constant 256 : i32
        %start = arith.muli %block32, %size : i32
        %at = tile.elementwise add %iota, %start : {reg([256], "i32", RUNS)}
        %mask = tile.elementwise lt %at, %n : {reg([256], "i1", RUNS)}
        %x = tile.gather %from[%at] mask %mask : {reg([256], format, RUNS)}
        {lines}"""
    plan = f"%from = tile.assume %a unit 0 align 16 : {view}\n%to = tile.assume %b unit 0 align 16 : {view}"
    return lowered(module_text(f"%a: {view}, %b: {view}, %n: i32", body, warps=2, blocks=2, plan=plan))


@on_each_device
def test_gathers_and_scatters_of_runs_are_vectors(device):
    module = indexed_module("f32", "tile.scatter %x, %to[%at] mask %mask")
    a, b = numbered(400, "f32") + 1, np.zeros(400, np.float32)
    run(module, [a, b, np.int32(301)], device)
    np.testing.assert_array_equal(b, a * (np.arange(400) < 301))
    assert "ld.global.v4" in print_module(module) and "st.global.v4" in print_module(module)


def test_an_index_out_of_bounds_is_skipped_and_reported():
    module = indexed_module("f32", "tile.scatter %x, %to[%at] mask %mask")
    b = np.zeros(512, np.float32)
    with pytest.raises(CheckError, match=r":\d+:\d+: an index of tile.scatter is out of bounds"):
        run(module, [np.ones(512, np.float32), b[:400], np.int32(401)], "simulator")
    np.testing.assert_array_equal(b, np.arange(512) < 400)


@on_each_device
@pytest.mark.parametrize(
    ("function", "format"),
    [
        ("add", "f32"),
        ("add", "bf16"),
        ("add", "i64"),
        ("max", "f32"),
        ("min", "f64"),
        ("max", "ui32"),
        ("xor", "i32"),
    ],
)
def test_atomics(function, format, device):
    lines = f"""%low = arith.constant 63 : i32
        %bin = tile.elementwise and %at, %low : {reg([256], "i32", RUNS)}
        %old = tile.atomic {function} %x, %to[%bin] mask %mask : {reg([256], format, RUNS)}"""
    a, b = numbered(512, format), np.full(64, 4, dtype(format))
    want = elements.reduce(function, np.vstack([b, a[:448].reshape(7, 64)]), 0)[0]
    run(indexed_module(format, lines), [a, b, np.int32(448)], device)
    np.testing.assert_array_equal(b.astype(float), want.astype(float))


@on_each_device
@pytest.mark.parametrize("format", ["f16", "f64", "i32"])
def test_atomics_give_the_old_values(format, device):
    lines = f"""%old = tile.atomic add %x, %to[%at] mask %mask : {reg([256], format, RUNS)}
        tile.scatter %old, %from[%at]"""
    a, b = numbered(512, format), np.full(512, 4, dtype(format))
    wanted, total = np.arange(512) < 300, a + b
    run(indexed_module(format, lines), [a, b, np.int32(300)], device)
    np.testing.assert_array_equal(a, 4 * wanted)
    np.testing.assert_array_equal(b, np.where(wanted, total, 4))


@on_each_device
@pytest.mark.parametrize(
    ("start", "stop", "step"), [(0, 5, 1), (7, 7, 2), (-9, 4, 4), (2**31 - 9, 2**31 - 1, 5)]
)
def test_loops_and_branches_carry_their_values(start, stop, step, device):
    tile = reg([3], "bf16", "reg = [3:d0*1], lane = [32:all], warp = []")
    body = f"""%zero = arith.constant 0 : i64
        %x = tile.load %halves[%c0] axes [0] : {tile}
        %r:3 = scf.for %i = %start to %stop step %step
            iter_args(%p = %zero, %q = %zero, %t = %x) -> (i64, i64, {tile}) : i32 {{
          %wide = tile.convert %i : i64
          %sum = arith.addi %p, %wide : i64
          %negative = arith.cmpi slt, %wide, %zero : i64
          %u = scf.if %negative -> ({tile}) {{
            scf.yield %t : {tile}
          }} else {{
            %doubled = tile.elementwise add %t, %t : {tile}
            scf.yield %doubled : {tile}
          }}
          scf.yield %q, %sum, %u : i64, i64, {tile}
        }}
        %two = arith.constant 2 : i64
        %last = scf.while (%v = %r#1) : (i64) -> i64 {{
          %more = arith.cmpi sgt, %v, %two : i64
          scf.condition(%more) %v : i64
        }} do {{
        ^body(%w: i64):
          %half = arith.divsi %w, %two : i64
          scf.yield %half : i64
        }}
        tile.store %r#0, %out[%c0] axes []
        tile.store %last, %out[%c1] axes []
        warp.sync role
        tile.store %r#2, %halves[%c0] axes [0]"""
    arguments = "%out: !tile.view<2xi64>, %halves: !tile.view<3xbf16>, %start: i32, %stop: i32, %step: i32"
    out, halves = np.zeros(2, np.int64), np.array([1, 2, 3], dtype("bf16"))
    run(lowered(module_text(arguments, body, warps=1)), [out, halves, *np.int32([start, stop, step])], device)
    p = q = 0
    for i in range(start, stop, step):
        p, q = q, p + i
    while q > 2:
        q //= 2
    assert out.tolist() == [p, q]
    assert halves.tolist() == [x * 2 ** sum(i >= 0 for i in range(start, stop, step)) for x in (1, 2, 3)]


def test_prints_and_assertions_speak_once_for_each_real_element(capsys):
    layout = "reg = [], lane = [4:d0*1, 8:all], warp = [2:all]"
    body = f"""%x = tile.load %a[%c0] axes [0] : {reg([3], "f16", layout)}
        tile.print "100% of block {{}}: {{}}" (%block, %x)
        %zero = arith.constant 0.0 : f16
        %positive = tile.elementwise gt %x, %zero : {reg([3], "i1", layout)}
        tile.assert %positive, "not positive" """
    module = lowered(module_text("%a: !tile.view<3xf16>", body, warps=2))
    run(module, [np.float16([1, 2.5, 3])], "simulator")
    assert capsys.readouterr().out.splitlines() == [f"100% of block 0: {x}" for x in (1, 2.5, 3)]
    with pytest.raises(CheckError, match="not positive"):
        run(module, [np.float16([1, -1, 3])], "simulator")
    assemble(print_module(module))


@on_each_device
def test_blocks_of_a_cluster_reach_each_others_memory(device):
    tile = reg([256], "f32", RUNS)
    body = f"""%one = arith.constant 1 : i32
        %rank = warp.rank
        %other = arith.xori %rank, %one : i32
        %sent = tile.alloc "sent" offset 0 : !tile.shared<256xf32>
        %x = tile.load %a[%block, %c0] axes [1] : {tile}
        warp.cluster_arrive
        warp.cluster_wait
        tile.write %x, %sent[%c0] to %other
        warp.cluster_arrive
        warp.cluster_wait
        %theirs = tile.read %sent[%c0] : {tile}
        %own = tile.read %sent[%c0] from %other : {tile}
        %difference = tile.elementwise sub %theirs, %own : {tile}
        tile.store %difference, %a[%block, %c0] axes [1]
        warp.cluster_arrive
        warp.cluster_wait"""
    a = numbered((2, 256), "f32")
    want = a[::-1] - a
    run(lowered(module_text("%a: !tile.view<2x256xf32>", body, warps=2, blocks=2, cluster=2)), [a], device)
    np.testing.assert_array_equal(a, want)
