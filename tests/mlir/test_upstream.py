"""What upstream's passes and IREE's lowerings write, against values worked out with NumPy."""

import ml_dtypes
import numpy as np
import pytest

from warploom.dialects.reader import read
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph

from ..support.graphs import PLACES, assert_close, normal, run, tiled

pytestmark = pytest.mark.parametrize("place", PLACES)


def gives(text, arguments, wanted, place):
    """The results, and then the memrefs that changed, are `wanted`: as read and printed, and as compiled."""
    for execute in (lambda x: run_graph(read(write(read(text))), x), lambda x: run(text, x, place)):
        copies = [argument.copy() for argument in arguments]
        found = list(execute(copies))
        found += [new for new, old in zip(copies, arguments) if new.tobytes() != old.tobytes()]
        assert len(found) == len(wanted)
        for pair in zip(found, wanted):
            assert_close(*pair)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("dialect", ["linalg", "tensor"])
def test_pack_pads_and_unpack_drops_the_padding(dialect, place):
    layout = "outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [%n, 2]"
    text = f"""func.func @main(%x: tensor<?x7xi32>, %n: index, %e: tensor<?x?x?x2xi32>)
        -> (tensor<?x?x?x2xi32>, tensor<?x7xi32>) {{
      %nine = arith.constant 9 : i32
      %p = {dialect}.pack %x padding_value(%nine : i32) {layout} into %e
          : tensor<?x7xi32> -> tensor<?x?x?x2xi32>
      %u = {dialect}.unpack %p {layout} into %x : tensor<?x?x?x2xi32> -> tensor<?x7xi32>
      return %p, %u : tensor<?x?x?x2xi32>, tensor<?x7xi32>
    }}"""
    x = np.arange(35, dtype=np.int32).reshape(5, 7)
    packed = np.pad(x, ((0, 1), (0, 1)), constant_values=9).reshape(3, 2, 2, 4).transpose(2, 0, 3, 1)
    gives(text, [x, np.int64(4), np.zeros_like(packed, order="C")], [packed, x], place)


def test_semi_affine_maps_and_mixed_radix_indices(place):
    text = """func.func @main(%i: index, %s: index) -> (index, index, index, index, index) {
      %up = affine.apply affine_map<(i)[s] -> (i ceildiv s)>(%i)[%s]
      %mixed = affine.min affine_map<(i)[s] -> (100, (i floordiv s) * s * 2 - i mod s)>(%i)[%s]
      %at:2 = affine.delinearize_index %i into (%s) : index, index
      %back = affine.linearize_index disjoint [%at#1, %at#0] by (%s, 3) : index
      return %up, %mixed, %at#0, %at#1, %back : index, index, index, index, index
    }"""
    gives(text, [np.int64(11), np.int64(4)], list(np.int64([3, 13, 2, 3, 11])), place)


def test_a_short_splat_of_booleans(place):
    text = """func.func @main() -> tensor<3xi1> {
      %all = arith.constant dense<true> : tensor<3xi1>
      return %all : tensor<3xi1>
    }"""
    gives(text, [], [np.ones(3, bool)], place)


def test_spellings_of_the_newest_mlir(place):
    text = """func.func @main(%m: memref<2xbf16>, %x: tensor<2xf32>) -> (f16, tensor<2xf32>) {
      %c1 = arith.constant 1 : index
      %a = "memref.load"(%m, %c1) <{invariant = false, alignment = 2}> : (memref<2xbf16>, index) -> bf16
      %b = memref.load %m[%c1] nontemporal(true) invariant(true) : memref<2xbf16>
      %sum = arith.addf %a, %b : bf16
      %half = arith.convertf %sum : bf16 to f16
      %y = linalg.elementwise <log2> ins(%x : tensor<2xf32>) outs(%x : tensor<2xf32>) -> tensor<2xf32>
      return %half, %y : f16, tensor<2xf32>
    }"""
    arguments = [np.array([1, 1.5], ml_dtypes.bfloat16), np.float32([2, 8])]
    gives(text, arguments, [np.float16(3), np.float32([1, 3])], place)


def test_bufferization_allocates_and_copies(place):
    text = """module attributes {tosa.target_env = #tosa.target_env<level = none>, other.id = #other<id 3>} {
    func.func @main(%x: tensor<3xi32> {other.layout = #other.layout<[1]>}) -> (tensor<3xi32>, tensor<3xi32>) {
      %seven = arith.constant 7 : i32
      %c1 = arith.constant 1 : index
      %e = bufferization.alloc_tensor() : tensor<3xi32>
      %sevens = linalg.fill ins(%seven : i32) outs(%e : tensor<3xi32>) -> tensor<3xi32>
      %same = bufferization.alloc_tensor() copy(%x) : tensor<3xi32>
      %m = bufferization.to_memref %same : memref<3xi32, strided<[?], offset: ?>>
      %own = bufferization.clone %m : memref<3xi32, strided<[?], offset: ?>> to memref<3xi32>
      memref.store %seven, %own[%c1] : memref<3xi32>
      %y = bufferization.to_tensor %own : memref<3xi32>
      return %sevens, %y : tensor<3xi32>, tensor<3xi32>
    }}"""
    gives(text, [ints(1, 2, 3)], [ints(7, 7, 7), ints(1, 7, 3)], place)


def test_a_strided_memref_becomes_a_tensor_and_takes_one(place):
    odd = "memref<2xi32, strided<[2], offset: 1>>"
    text = f"""func.func @main(%m: memref<4xi32>) -> tensor<2xi32> {{
      %odd = memref.subview %m[1] [2] [2] : memref<4xi32> to {odd}
      %x = bufferization.to_tensor %odd restrict : {odd} to tensor<2xi32>
      %y = arith.muli %x, %x : tensor<2xi32>
      bufferization.materialize_in_destination %y in writable %odd : (tensor<2xi32>, {odd}) -> ()
      return %x : tensor<2xi32>
    }}"""
    gives(text, [ints(1, 2, 3, 4)], [ints(2, 4), ints(1, 4, 3, 16)], place)


def test_a_transposed_memref_is_read_and_written(place):
    turned = "memref<4x2x3xf32, strided<[1, 12, 4]>>"
    text = f"""func.func @main(%x: memref<2x3x4xf32>, %y: memref<4x2x3xf32>, %z: memref<2x3x4xf32>) {{
      %from = memref.transpose %x (i, j, k) -> (k, i, j) : memref<2x3x4xf32> to {turned}
      %to = memref.transpose %z (i, j, k) -> (k, i, j) : memref<2x3x4xf32> to {turned}
      linalg.add ins(%from, %y : {turned}, memref<4x2x3xf32>) outs(%to : {turned})
      return
    }}"""
    x, y, z = normal((2, 3, 4), (4, 2, 3), (2, 3, 4))
    gives(text, [x, y, z], [x + y.transpose(1, 2, 0)], place)


def test_a_view_reads_and_writes_bytes(place):
    text = """func.func @main(%bytes: memref<24xi8>) {
      %c0 = arith.constant 0 : index
      %c8 = arith.constant 8 : index
      %halves = memref.view %bytes[%c0][] : memref<24xi8> to memref<2x2xi16>
      %floats = memref.view %bytes[%c8][] : memref<24xi8> to memref<2x2xf32>
      linalg.copy ins(%halves : memref<2x2xi16>) outs(%floats : memref<2x2xf32>)
      return
    }"""
    before = np.arange(-128, 112, 10, dtype=np.int8)
    after = np.concatenate([before[:8], before[:8].view(np.int16).astype(np.float32).view(np.int8)])
    gives(text, [before], [after], place)


LOOPS = {
    "affine": """
      affine.for %i = 0 to 6 { affine.for %j = 0 to 4 { affine.for %k = 0 to 5 {
        %x = affine.load %a[%i, %k] : memref<6x5xf32>
        %y = affine.load %b[%k, %j] : memref<5x4xf32>
        %old = affine.load %c[%i + 1, %j] : memref<7x4xf32>
        %product = arith.mulf %x, %y : f32
        %new = arith.addf %old, %product : f32
        affine.store %new, %c[%i + 1, %j] : memref<7x4xf32>
      }}}""",
    "parallel": """
      scf.parallel (%i, %j) = (%c1, %c0) to (%c7, %c4) step (%c1, %c1) {
        %old = memref.load %c[%i, %j] : memref<7x4xf32>
        %row = arith.subi %i, %c1 : index
        %sum = scf.parallel (%k) = (%c0) to (%c5) step (%c1) init (%old) -> f32 {
          %x = memref.load %a[%row, %k] : memref<6x5xf32>
          %y = memref.load %b[%k, %j] : memref<5x4xf32>
          %product = arith.mulf %x, %y : f32
          scf.reduce(%product : f32) {
          ^bb0(%p: f32, %q: f32):
            %both = arith.addf %p, %q : f32
            scf.reduce.return %both : f32
          }
        }
        memref.store %sum, %c[%i, %j] : memref<7x4xf32>
        scf.reduce
      }""",
    "affine.parallel": """
      affine.parallel (%i, %j) = (max(1, symbol(%c0)), 0) to (7, min(9, symbol(%c4))) {
        %old = affine.load %c[%i, %j] : memref<7x4xf32>
        %sum = affine.parallel (%k) = (0) to (10) step (2) reduce ("addf") -> f32 {
          %x = affine.load %a[%i - 1, %k floordiv 2] : memref<6x5xf32>
          %y = affine.load %b[%k floordiv 2, %j] : memref<5x4xf32>
          %product = arith.mulf %x, %y : f32
          affine.yield %product : f32
        }
        %new = arith.addf %old, %sum : f32
        affine.store %new, %c[%i, %j] : memref<7x4xf32>
      }""",
    "hoisted": """
      affine.for %i = 0 to 6 { affine.for %k = 0 to 5 {
        %x = affine.load %a[%i, %k] : memref<6x5xf32>
        affine.for %j = 0 to 4 {
          %y = affine.load %b[%k, %j] : memref<5x4xf32>
          %old = affine.load %c[%i + 1, %j] : memref<7x4xf32>
          %product = arith.mulf %x, %y : f32
          %new = arith.addf %old, %product : f32
          affine.store %new, %c[%i + 1, %j] : memref<7x4xf32>
        }
      }}""",
    "imperfect": """
      affine.for %i = 1 to 7 { affine.for %j = 0 to %c4 {
        %first = affine.load %c[%i, %j] : memref<7x4xf32>
        affine.store %first, %c[%i, %j] : memref<7x4xf32>
        affine.for %k = max affine_map<() -> (0, -3)>() to min affine_map<()[n] -> (n, 9)>()[%c7] {
          %term = affine.if affine_set<(k) : (4 - k >= 0)>(%k) -> f32 {
            %x = affine.load %a[%i - 1, %k + symbol(%c0)] : memref<6x5xf32>
            %y = affine.load %b[%k, %j] : memref<5x4xf32>
            %product = arith.mulf %x, %y : f32
            affine.yield %product : f32
          } else {
            %zero = arith.constant 0.0 : f32
            affine.yield %zero : f32
          }
          %old = affine.load %c[%i, %j] : memref<7x4xf32>
          %new = arith.addf %old, %term : f32
          affine.store %new, %c[%i, %j] : memref<7x4xf32>
        }
      }}""",
}


@pytest.mark.parametrize("form", LOOPS)
def test_loops_over_elements_become_one_kernel(form, place):
    constants = "".join(f"%c{n} = arith.constant {n} : index\n" for n in (0, 1, 4, 5, 7))
    text = f"""func.func @main(%a: memref<6x5xf32>, %b: memref<5x4xf32>, %c: memref<7x4xf32>) {{
      {constants} {LOOPS[form]}
      return
    }}"""
    a, b, c = normal((6, 5), (5, 4), (7, 4))
    gives(text, [a, b, c], [c + np.pad(a @ b, ((1, 0), (0, 0)))], place)
    assert not any(op.name == "scf.for" and "tile.grid" in str(op) for op in tiled(text).walk())


ROWS = """func.func @main(%x: memref<?x4xi32>) {
  %c0 = arith.constant 0 : index
  %rows = memref.dim %x, %c0 : memref<?x4xi32>
  affine.for %i = 1 to %rows {
    %sum = affine.parallel (%j) = (0) to (4) reduce ("addi") -> i32 {
      %term = affine.load %x[ROW, %j] : memref<?x4xi32>
      affine.yield %term : i32
    }
    %twice = arith.addi %sum, %sum : i32
    affine.for %j = 0 to 4 {
      %old = affine.load %x[%i, %j] : memref<?x4xi32>
      %new = arith.subi %old, %twice : i32
      affine.store %new, %x[%i, %j] : memref<?x4xi32>
    }
    affine.store %sum, %x[%i, 2] : memref<?x4xi32>
  }
  return
}"""


@pytest.mark.parametrize("back", [0, 1])
def test_statements_get_their_own_nests_unless_a_row_reads_another(back, place):
    text, x = ROWS.replace("ROW", f"%i - {back}"), np.arange(20, dtype=np.int32).reshape(5, 4)
    wanted = x.copy()
    for i in range(1, 5):
        total = wanted[i - back].sum()
        wanted[i] -= 2 * total
        wanted[i, 2] = total
    gives(text, [x], [wanted], place)
    assert any(op.name == "scf.for" and "tile.grid" in str(op) for op in tiled(text).walk()) == bool(back)


@pytest.mark.parametrize(
    ("trips", "operands", "wanted"), [(0, "%x, %s", 5), (3, "%x, %s", -3), (3, "%s, %x", -1)]
)
def test_a_loop_on_scalars_keeps_its_order_unless_it_only_reduces(trips, operands, wanted, place):
    text = f"""func.func @main(%a: memref<3xi32>) {{
      %five = arith.constant 5 : i32
      %last = affine.for %i = 0 to {trips} iter_args(%s = %five) -> (i32) {{
        %x = affine.load %a[%i] : memref<3xi32>
        %next = arith.subi {operands} : i32
        affine.yield %next : i32
      }}
      affine.store %last, %a[0] : memref<3xi32>
      return
    }}"""
    gives(text, [ints(1, 2, 3)], [ints(wanted, 2, 3)], place)
    assert ("tile.reduce" in str(tiled(text))) == (operands == "%s, %x")


@pytest.mark.parametrize("before", ["", "%old = affine.load %x[0] : memref<3xi32>"])
def test_a_loop_fills_a_whole_argument_with_a_constant(before, place):
    text = f"""func.func @main(%x: memref<3xi32>) {{
      {before}
      %seven = arith.constant 7 : i32
      affine.for %i = 0 to 3 {{ affine.store %seven, %x[%i] : memref<3xi32> }}
      return
    }}"""
    gives(text, [ints(1, 2, 3)], [ints(7, 7, 7)], place)


def test_a_loop_that_reads_what_it_wrote_elsewhere_keeps_its_order(place):
    text = """func.func @main(%x: memref<5xi32>) {
      affine.for %i = 1 to 5 {
        %before = affine.load %x[%i - 1] : memref<5xi32>
        %here = affine.load %x[%i] : memref<5xi32>
        %sum = arith.addi %before, %here : i32
        affine.store %sum, %x[%i] : memref<5xi32>
      }
      return
    }"""
    gives(text, [ints(1, 2, 3, 4, 5)], [ints(1, 3, 6, 10, 15)], place)


@pytest.mark.parametrize(("body", "wanted"), [("%new", [6, 0, 8]), ("%sum", [6, 0, 13]), ("%odd", [6, 0, 3])])
def test_irees_scatter_skips_what_is_masked_or_out_of_range(body, wanted, place):
    text = f"""func.func @main(%x: tensor<2x3xi32>, %at: tensor<2x3xi32>, %mask: tensor<2x3xi1>)
        -> tensor<3xi32> {{
      %zeros = arith.constant dense<0> : tensor<3xi32>
      %y = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false)
          ins(%x, %at, %mask : tensor<2x3xi32>, tensor<2x3xi32>, tensor<2x3xi1>)
          outs(%zeros : tensor<3xi32>) {{
      ^bb0(%new: i32, %old: i32):
        %sum = arith.addi %new, %old : i32
        %odd = arith.subi %new, %old : i32
        iree_linalg_ext.yield {body} : i32
      }} -> tensor<3xi32>
      return %y : tensor<3xi32>
    }}"""
    arguments = [ints([5, 6, 7], [8, 9, 10]), ints([2, 0, -1], [2, 3, 1]), ints([1, 1, 1], [1, 1, 0]) > 0]
    gives(text, arguments, [ints(*wanted)], place)


def test_irees_scan(place):
    text = """func.func @main(%x: tensor<4xi32>, %first: tensor<i32>) -> tensor<4xi32> {
      %y:2 = iree_linalg_ext.scan dimension(0) inclusive(false) ins(%x : tensor<4xi32>)
          outs(%x, %first : tensor<4xi32>, tensor<i32>) {
      ^bb0(%total: i32, %next: i32):
        %sum = arith.addi %total, %next : i32
        iree_linalg_ext.yield %sum : i32
      } -> tensor<4xi32>, tensor<i32>
      return %y#0 : tensor<4xi32>
    }"""
    gives(text, [ints(1, 2, 3, 4), np.array(10, np.int32)], [ints(10, 11, 13, 16)], place)


@pytest.mark.parametrize(("extent", "length", "predicate"), [("9", 9, "sle"), ("?", 600, "slt")])
def test_irees_sort_is_stable(extent, length, predicate, place):
    type = f"tensor<{extent}x2xi32>"
    text = f"""func.func @main(%keys: {type}, %values: {type}) -> ({type}, {type}) {{
      %y:2 = iree_linalg_ext.sort dimension(0) outs(%keys, %values : {type}, {type}) {{
      ^bb0(%a: i32, %b: i32, %c: i32, %d: i32):
        %first = arith.cmpi {predicate}, %a, %b : i32
        iree_linalg_ext.yield %first : i1
      }} -> {type}, {type}
      return %y#0, %y#1 : {type}, {type}
    }}"""
    keys, values = np.random.default_rng(0).integers(0, length // 3, (2, length, 2), np.int32)
    order = np.argsort(keys, 0, kind="stable")
    gives(text, [keys, values], [np.take_along_axis(x, order, 0) for x in (keys, values)], place)


@pytest.mark.parametrize(("length", "comparison"), [(9, "olt, %a, %b"), (300, "uge, %b, %a")])
def test_a_plain_comparison_sorts_nans_last(length, comparison, place):
    type = f"tensor<{length}xf32>"
    text = f"""func.func @main(%keys: {type}) -> {type} {{
      %y = iree_linalg_ext.sort dimension(0) outs(%keys : {type}) {{
      ^bb0(%a: f32, %b: f32):
        %first = arith.cmpf {comparison} : f32
        iree_linalg_ext.yield %first : i1
      }} -> {type}
      return %y : {type}
    }}"""
    keys = np.random.default_rng(0).standard_normal(length, np.float32)
    keys[1::4] = np.nan
    gives(text, [keys], [np.sort(keys)], place)


@pytest.mark.parametrize("length", [300, 4200])
def test_irees_topk_prefers_lower_indices(length, place):
    text = """func.func @main(%x: tensor<300xf32>) -> (tensor<4xf32>, tensor<4xi32>) {
      %least = arith.constant dense<0xFF800000> : tensor<4xf32>
      %none = arith.constant dense<2147483647> : tensor<4xi32>
      %y:2 = iree_linalg_ext.topk dimension(0) ins(%x : tensor<300xf32>)
          outs(%least, %none : tensor<4xf32>, tensor<4xi32>) {
      ^bb0(%a: f32, %b: f32):
        %first = arith.cmpf ogt, %a, %b : f32
        iree_linalg_ext.yield %first : i1
      } -> tensor<4xf32>, tensor<4xi32>
      return %y#0, %y#1 : tensor<4xf32>, tensor<4xi32>
    }"""
    x, best = np.full(length, -np.inf, np.float32), ints(280, 7, length - 1, 0)
    x[best[:3]] = 2, 1, 1
    gives(text.replace("300", str(length)), [x], [x[best], best], place)
