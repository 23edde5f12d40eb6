"""The host plan and the `tile` level, on hand-written IR."""

import numpy as np
import pytest
from ml_dtypes import float8_e5m2

import warploom as wl
from warploom.dialects.reader import read
from warploom.interpreter import run, views

CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 3, 4, 8))
MATRIX, VECTOR, INTEGERS = "!tile.view<?x?xf32>", "!tile.view<?xf32>", "!tile.view<?xi32>"


def plan(signature, body, *arguments, **options):
    return run(read(f"func.func @f{signature} {{\n{CONSTANTS}\n{body}\n}}"), arguments, **options)


def kernel(parameters, body, *arguments):
    grid = f'tile.grid "k" (%point) to (%c1) step (%c1) {{\n{body}\n}}\nfunc.return'
    plan(f"({parameters})", grid, *arguments)


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_windows_are_filled_and_clipped_on_every_side():
    x, y = numbers(2, 3), np.full((4, 5), np.nan, np.float32)
    body = """
      %before = arith.constant -1 : index
      %fill = arith.constant 9.0 : f32
      %t = tile.load %x[%before, %before] axes [1, 0] fill %fill : !tile.reg<8x4xf32>
      tile.store %t, %y[%c0, %c0] axes [1, 0]
      tile.store %fill, %y[%c8, %c0] axes []"""
    kernel(f"%x: {MATRIX}, %y: {MATRIX}", body, x, y)
    np.testing.assert_array_equal(y, np.pad(x, 1, constant_values=9))


def test_a_loaded_tile_outlives_a_store_to_its_window():
    x = numbers(4)
    body = """
      %low = tile.load %x[%c0] axes [0] : !tile.reg<2xf32>
      %high = tile.load %x[%c2] axes [0] : !tile.reg<2xf32>
      tile.store %high, %x[%c0] axes [0]
      tile.store %low, %x[%c2] axes [0]"""
    kernel(f"%x: {VECTOR}", body, x)
    assert x.tolist() == [2, 3, 0, 1]


def test_partial_reductions_scans_and_rearrangements():
    x, y = numbers(2, 8), np.zeros((2, 4), np.float32)
    body = """
      %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<2x8xf32>
      %partial = tile.reduce add %t axis 1 groups 2 every 2 : !tile.reg<2x2xf32>
      %running = tile.scan add %t axis 1 : !tile.reg<2x8xf32>
      %last = tile.slice %running at [0, 6] : !tile.reg<2x2xf32>
      %flipped = tile.transpose %last order [1, 0] : !tile.reg<2x2xf32>
      %both = tile.concat %partial, %flipped axis 1 : !tile.reg<2x4xf32>
      tile.store %both, %y[%c0, %c0] axes [0, 1]"""
    kernel(f"%x: {MATRIX}, %y: {MATRIX}", body, x, y)
    assert y.tolist() == [[10, 18, 21, 77], [42, 50, 28, 92]]


def test_atomics_on_one_element_all_count():
    bins, picks, before = np.zeros(2, np.int32), np.array([1, 0, 1, 1], np.int32), np.zeros(4, np.int32)
    body = """
      %i = tile.load %picks[%c0] axes [0] : !tile.reg<4xi32>
      %one = arith.constant 1 : i32
      %ones = tile.splat %one : !tile.reg<4xi32>
      %old = tile.atomic add %ones, %bins[%i] : !tile.reg<4xi32>
      tile.store %old, %before[%c0] axes [0]"""
    kernel(f"%bins: {INTEGERS}, %picks: {INTEGERS}, %before: {INTEGERS}", body, bins, picks, before)
    assert (bins.tolist(), before.tolist()) == ([1, 3], [0, 0, 1, 2])


GATHER = """
  %i = tile.load %picks[%c0] axes [0] : !tile.reg<3xi32>
  %zero = arith.constant 0 : i32
  %wanted = tile.elementwise ge %i, %zero : !tile.reg<3xi1>
  %t = tile.gather %x[%i] mask %wanted : !tile.reg<3xf32>
  tile.print "picked {}" (%t)"""


def test_a_masked_index_is_not_checked(capsys):
    kernel(f"%x: {VECTOR}, %picks: {INTEGERS}", GATHER, numbers(3) + 0.5, np.array([2, -5, 1], np.int32))
    assert capsys.readouterr().out == "picked 2.5\npicked 0\npicked 1.5\n"


def test_a_bad_index_names_its_line():
    with pytest.raises(wl.CheckError, match=r":13:3: tile.gather has the index 3, out of bounds"):
        kernel(f"%x: {VECTOR}, %picks: {INTEGERS}", GATHER, numbers(3), np.array([2, 3, 1], np.int32))


def test_a_failed_assertion_names_its_line():
    with pytest.raises(wl.CheckError, match=r":9:1: .*must hold"):
        kernel("%flag: i1", 'tile.assert %flag, "must hold"', False)


def test_a_store_to_a_read_only_array_is_refused():
    with pytest.raises(wl.CheckError, match="read-only"):
        kernel(
            f"%x: {VECTOR}, %v: f32", "tile.store %v, %x[%c0] axes []", np.broadcast_to(numbers(1), 4), 1.0
        )


def test_while_loops_and_branches():
    body = """
      %end:2 = scf.while (%x = %n, %steps = %c0) : (index, index) -> (index, index) {
        %more = arith.cmpi ne, %x, %c1 : index
        scf.condition(%more) %x, %steps : index, index
      } do {
      ^bb0(%x: index, %steps: index):
        %rest = arith.remsi %x, %c2 : index
        %even = arith.cmpi eq, %rest, %c0 : index
        %next = scf.if %even -> (index) {
          %half = arith.divsi %x, %c2 : index
          scf.yield %half : index
        } else {
          %triple = arith.muli %x, %c3 : index
          %odd = arith.addi %triple, %c1 : index
          scf.yield %odd : index
        }
        %count = arith.addi %steps, %c1 : index
        scf.yield %next, %count : index, index
      }
      func.return %end#1 : index"""
    assert plan("(%n: index) -> index", body, 27) == [111]


def test_unwritten_elements_show_and_only_the_chosen_blocks_run():
    body = f"""
      %y = host.alloc (%c8) : {VECTOR}
      tile.grid "k" (%i) to (%c8) step (%c2) {{
        %v = tile.convert %i : f32
        tile.store %v, %y[%i] axes []
      }}
      func.return %y : {VECTOR}"""
    told = []
    (y,) = plan(f"() -> {VECTOR}", body, only_blocks=[3, 1, 9], progress=lambda *pair: told.append(pair))
    np.testing.assert_array_equal(y, [np.nan, np.nan, 2, np.nan, np.nan, np.nan, 6, np.nan])
    assert told == [(1, 2), (2, 2)]


@pytest.mark.parametrize(("dtype", "format"), [(np.float32, "f32"), (float8_e5m2, "f8E5M2")])
def test_a_view_stays_inside_its_base(dtype, format):
    view = f"!tile.view<?x{format}>"
    signature = f"(%x: {view}, %offset: index, %stride: index) -> {view}"
    body = f"%v = tile.view %x offset %offset sizes [%c3] strides [%stride] : {view}\nfunc.return %v : {view}"
    x = np.arange(5).astype(dtype)
    assert plan(signature, body, x, 4, -2)[0].tolist() == [4, 2, 0]
    for offset, stride in [(3, 1), (1, -1)]:
        with pytest.raises(wl.CheckError, match=r"tile.view reaches elements"):
            plan(signature, body, x, offset, stride)


ALIGNED = views.allocate((8, 8), np.dtype(np.float32))


@pytest.mark.parametrize(
    ("x", "fits"),
    [
        (ALIGNED, True),
        (ALIGNED[::2, 4:], True),
        (ALIGNED[::-1][:1], True),
        (ALIGNED[:, 1:5], False),
        (ALIGNED[:, :7], False),
        (ALIGNED[::-1], False),
        (ALIGNED.T, False),
        (ALIGNED[:0], False),
        (np.broadcast_to(ALIGNED[0], (8, 8)), False),
    ],
)
def test_fits_says_whether_an_assumption_holds(x, fits):
    test = "%fits = host.fits %x unit 1 align 16\nfunc.return %fits : i1"
    assert plan(f"(%x: {MATRIX}) -> i1", test, x) == [fits]
    assumption = f"%y = tile.assume %x unit 1 align 16 : {MATRIX}\nfunc.return"
    if fits:
        plan(f"(%x: {MATRIX})", assumption, x)
    else:
        with pytest.raises(wl.ArgumentError, match=r"tile.assume needs"):
            plan(f"(%x: {MATRIX})", assumption, x)


def test_the_plan_refuses_arguments():
    with pytest.raises(wl.ArgumentError, match="too small"):
        plan("(%ok: i1)", 'host.assert %ok, "too small"\nfunc.return', False)
    with pytest.raises(wl.ArgumentError, match=r"argument 0 is float64\[2\]"):
        plan(f"(%x: {VECTOR})", "func.return", np.zeros(2))


def test_an_op_out_of_place_is_refused():
    with pytest.raises(wl.CompileError, match=r"tile.load cannot run here"):
        plan(f"(%x: {VECTOR})", "%v = tile.load %x[%c0] axes [] : f32\nfunc.return", numbers(1))
