"""Scatters and updates of slices: that they are right, and that they cost only what they touch."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import tile

from ..support.graphs import PLACES, agree, kernels, normal, run, tiled
from .test_fusion import buffers, ops

everywhere = pytest.mark.parametrize("place", PLACES)
BODIES = {
    "replace": "tm_tensor.yield %new : f32",
    "add": "%r = arith.addf %new, %old : f32\n tm_tensor.yield %r : f32",
    "max": "%r = arith.maximumf %new, %old : f32\n tm_tensor.yield %r : f32",
    "divide": "%r = arith.divf %old, %new : f32\n tm_tensor.yield %r : f32",
}


def scatter(body, count, rows, width, unique=False, kind="tensor"):
    updates, indices, whole = (
        f"{kind}<{x}>" for x in (f"{count}x{width}xf32", f"{count}x1xi64", f"{rows}x{width}xf32")
    )
    name, result, returned = ("%y =", f"-> {whole}", f"%y : {whole}") if kind == "tensor" else ("", "", "")
    return f"""
    func.func @main(%u: {updates}, %i: {indices}, %x: {whole}) {result} {{
      {name} tm_tensor.scatter {{dimension_map = array<i64: 0>}} unique_indices({str(unique).lower()})
          ins(%u, %i : {updates}, {indices}) outs(%x : {whole}) {{
      ^bb0(%new: f32, %old: f32):
        {BODIES[body]}
      }} {result}
      return {returned}
    }}"""


@everywhere
@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_scatters(body, unique, kind, place):
    updates, whole = normal((40, 70), (50, 70))
    indices = np.random.default_rng(0).choice(50, (40, 1), replace=not unique)
    agree(scatter(body, 40, 50, 70, unique, kind), updates, indices, whole, place=place)


@everywhere
@pytest.mark.parametrize("count", [0, 1, 6000])
def test_the_last_of_many_updates_stays(count, place):
    updates, whole = normal((count, 4), (50, 4))
    indices = np.random.default_rng(0).choice(50, (count, 1))
    agree(scatter("replace", count, 50, 4), updates, indices, whole, place=place)


@everywhere
@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize("body", ["replace", "add"])
def test_an_update_is_skipped_even_where_its_place_is_known_to_exist(body, kind, place):
    """With one row, every place is row 0."""
    source = scatter(body, 5, 1, 70, kind=kind).replace("{dim", "{warploom.skip_outside, dim")
    updates, whole = normal((5, 70), (1, 70))
    wanted = updates[3:4] + (body == "add") * (whole + updates[1])
    results = run(source, [updates, np.array([[1], [0], [-1], [0], [7]]), whole], place)
    np.testing.assert_allclose([*results, whole][0], wanted, atol=1e-6)


@pytest.mark.parametrize("index", [-1, 50])
@pytest.mark.parametrize("body", BODIES)
def test_a_bad_index_is_reported(body, index):
    with pytest.raises(wl.CheckError, match=r"an index of tm_tensor\.scatter is out of range"):
        run(scatter(body, 2, 50, 8), [*normal((2, 8)), np.array([[3], [index]]), *normal((50, 8))])


@pytest.mark.parametrize("body", ["replace", "add"])
def test_a_scatter_into_a_memref_touches_only_its_rows(body):
    module = tiled(scatter(body, 1, 1 << 20, 128, kind="memref"))
    assert len(kernels(module)) == 1 and not buffers(module)


SLICES = """
!first = memref<2x64xf32, strided<[64, 1], offset: 64>>
!second = memref<2x64xf32, strided<[64, 1], offset: 128>>
func.func @main(%x: memref<{n}x64xf32>, %new: memref<2x64xf32>, %out: memref<8x64xf32>) {{
  %a = memref.subview %x[1, 0] [2, 64] [1, 1] : memref<{n}x64xf32> to !first
  %b = memref.subview %x[2, 0] [2, 64] [1, 1] : memref<{n}x64xf32> to !second
  %top = memref.subview %x[0, 0] [8, 64] [1, 1] : memref<{n}x64xf32> to memref<8x64xf32, strided<[64, 1]>>
  %old = memref.alloc() : memref<2x64xf32>
  memref.copy %a, %old : !first to memref<2x64xf32>
  memref.copy %new, %a : memref<2x64xf32> to !first
  memref.copy %old, %b : memref<2x64xf32> to !second
  memref.copy %top, %out : memref<8x64xf32, strided<[64, 1]>> to memref<8x64xf32>
  memref.copy %old, %new : memref<2x64xf32> to memref<2x64xf32>
  return
}}"""


@everywhere
def test_slices_are_written_in_order_and_old_values_are_kept(place):
    agree(SLICES.format(n=10), *normal((10, 64), (2, 64), (8, 64)), place=place)
    assert buffers(tiled(SLICES.format(n=1 << 20))) == [(2, 64)]


MOMENTUM = """
#same = affine_map<(i) -> (i)>
func.func @main(%weight: memref<5000xf32>, %moment: memref<5000xf32>, %gradient: memref<5000xf32>) {
  linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel"]}
      ins(%gradient : memref<5000xf32>) outs(%moment, %weight : memref<5000xf32>, memref<5000xf32>) {
  ^bb0(%g: f32, %m: f32, %w: f32):
    %next = arith.addf %g, %w : f32
    %less = arith.subf %w, %m : f32
    linalg.yield %next, %less : f32, f32
  }
  return
}"""


@everywhere
def test_arrays_that_read_each_other_are_updated_by_one_kernel(place):
    module = tiled(MOMENTUM)
    assert (len(kernels(module)), len(ops(tile.LoadOp, module)), buffers(module)) == (1, 3, [])
    agree(MOMENTUM, *normal(5000, 5000, 5000), place=place)


@pytest.mark.parametrize("place", PLACES)
def test_a_stencil_in_a_loop_stores_its_result_and_not_each_shifted_part(place):
    text = """func.func @main(%first: tensor<66xf32>) -> tensor<66xf32> {
      %last = affine.for %i = 0 to 3 iter_args(%u = %first) -> (tensor<66xf32>) {
        %left = tensor.extract_slice %u[0][64][1] : tensor<66xf32> to tensor<64xf32>
        %right = tensor.extract_slice %u[2][64][1] : tensor<66xf32> to tensor<64xf32>
        %a = tensor.insert_slice %left into %u[1][64][1] : tensor<64xf32> into tensor<66xf32>
        %b = tensor.insert_slice %right into %u[1][64][1] : tensor<64xf32> into tensor<66xf32>
        %next = arith.addf %a, %b : tensor<66xf32>
        affine.yield %next : tensor<66xf32>
      }
      return %last : tensor<66xf32>
    }"""
    agree(text, *normal(66), place=place)
    assert sum(op.name == "tile.grid" and op.parent_op().name == "scf.for" for op in tiled(text).walk()) == 2
