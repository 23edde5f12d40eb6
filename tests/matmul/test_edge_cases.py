"""Kinds of fault that other kernel compilers have had, each at every level that it has and on a GPU."""

import itertools
from functools import cache

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl
from warploom.runtime.device import card_architecture

from ..support.matmuls import Matmul, assert_same, run
from ..support.ptxas import assemble

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("level", ["tile", "async", "ptx", GPU])
from_async = pytest.mark.parametrize("level", ["async", "ptx", GPU])
checked = pytest.mark.parametrize("level", ["async", "ptx"])


@cache
def compiled(source, arch="sm_90a", **options):
    program = wl.compile(source, arch=arch, **options)
    assemble(program.ptx)
    return program


def check_matmul(case, level, **options):
    """One program with `?` extents serves every shape."""
    program = compiled(
        Matmul(0, 0, 0, dynamic="mnk").source, card_architecture() if level == "gpu" else "sm_90a", **options
    )
    inputs = case.inputs()
    assert_same(run(program, inputs, level), case.expected(inputs), str(case))


def function(signature, body):
    constants = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 16, 32, 64, 130, 512))
    return f"func.func @edge{signature} {{\n{constants}\n{body}\n}}"


@everywhere
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_a_ring_deeper_than_the_loop_is_long(stages, level):
    for m, k in [(128, 64), (1, 128), (128, 192)]:
        check_matmul(Matmul(m, 128, k), level, tile=(128, 128, 64), stages=stages)


@everywhere
@pytest.mark.parametrize("shape", [(64, 64, 0), (0, 64, 64), (64, 0, 64), (0, 0, 0)])
def test_zero_extents(shape, level):
    check_matmul(Matmul(*shape), level, tile=(128, 128, 64), stages=3)


@everywhere
def test_phases_carry_on_across_persistent_tiles(level):
    check_matmul(Matmul(256, 384, 320), level, tile=(128, 128, 64), stages=3, blocks=2)


@everywhere
def test_one_loop_mixes_tma_and_plain_loads(level):
    case = Matmul(128, 128, 256, storage=("odd_pitch", "dense"))
    check_matmul(case, level, tile=(64, 64, 64), blocks=1)


@everywhere
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_slot_is_not_refilled_under_a_second_reader(cluster, level):
    for _ in range(100 if level == "gpu" else 1):
        check_matmul(Matmul(512, 64, 256), level, tile=(128, 64, 64), stages=2, cluster=cluster, blocks=2)


@everywhere
def test_a_pitch_that_tma_cannot_take(level):
    check_matmul(Matmul(64, 64, 511), level, tile=(64, 64, 64), blocks=1)


GROUPED = function(
    "(%a: !tile.view<16x?xf16>, %b: !tile.view<?x16xf16>, %ends: !tile.view<6xi32>)"
    " -> !tile.view<5x16x16xf32>",
    """
    %c = host.alloc () : !tile.view<5x16x16xf32>
    %groups = arith.constant 5 : index
    tile.grid "grouped" (%g) to (%groups) step (%c1) blocks 1 {
      %next = arith.addi %g, %c1 : index
      %first = tile.load %ends[%g] axes [] : i32
      %last = tile.load %ends[%next] axes [] : i32
      %start = arith.index_cast %first : i32 to index
      %stop = arith.index_cast %last : i32 to index
      %zero = arith.constant 0.0 : f32
      %zeros = tile.splat %zero : !tile.reg<16x16xf32>
      %total = scf.for %k = %start to %stop step %c16 iter_args(%sum = %zeros) -> (!tile.reg<16x16xf32>) {
        %left = tile.load %a[%c0, %k] axes [0, 1] : !tile.reg<16x16xf16>
        %right = tile.load %b[%k, %c0] axes [0, 1] : !tile.reg<16x16xf16>
        %more = tile.matmul %left, %right plus %sum : !tile.reg<16x16xf32>
        scf.yield %more : !tile.reg<16x16xf32>
      }
      tile.store %total, %c[%g, %c0, %c0] axes [1, 2]
    }
    func.return %c : !tile.view<5x16x16xf32>""",
)


@everywhere
def test_a_loop_of_no_trips_leaves_no_old_accumulator(level):
    ends = np.cumsum([0, 0, 16, 16, 0, 32], dtype=np.int32)
    a, b = Matmul(16, 16, 64, "f16").inputs()
    expected = [a[:, i:j].astype(np.float32) @ b[i:j].astype(np.float32) for i, j in itertools.pairwise(ends)]
    assert_same(run(compiled(GROUPED), [a, b, ends], level), np.array(expected))


@everywhere
def test_a_copy_from_a_start_that_tma_cannot_take(level):
    source = function(
        "(%x: !tile.view<256xf16>) -> !tile.view<64xf16>",
        """
        %y = host.alloc () : !tile.view<64xf16>
        tile.grid "copy" (%i) to (%c1) step (%c1) {
          %t = tile.load %x[%c130] axes [0] : !tile.reg<64xf16>
          tile.store %t, %y[%c0] axes [0]
        }
        func.return %y : !tile.view<64xf16>""",
    )
    x = np.arange(256, dtype=np.float16)
    assert_same(run(compiled(source), [x], level), x[130:194])


@everywhere
@pytest.mark.parametrize("columns", [466, 464])
def test_a_store_stops_at_its_view_and_not_at_the_next_16_bytes(columns, level):
    source = function(
        "(%a: !tile.view<64x64xf16>, %b: !tile.view<64x512xf16>, %buffer: !tile.view<64x512xi8>, %n: index)"
        " -> !tile.view<64x512xi8>",
        """
        %pitch = tile.stride %buffer, 0
        %unit = tile.stride %buffer, 1
        %part = tile.view %buffer offset %c0 sizes [%c64, %n] strides [%pitch, %unit] : !tile.view<64x?xi8>
        tile.grid "store" (%j) to (%n) step (%c64) {
          %left = tile.load %a[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf16>
          %right = tile.load %b[%c0, %j] axes [0, 1] : !tile.reg<64x64xf16>
          %product = tile.matmul %left, %right : !tile.reg<64x64xf32>
          %bytes = tile.convert %product : !tile.reg<64x64xi8>
          tile.store %bytes, %part[%c0, %j] axes [0, 1]
        }
        func.return %buffer : !tile.view<64x512xi8>""",
    )
    inputs = [np.eye(64, dtype=np.float16), np.ones((64, 512), np.float16), np.full((64, 512), -1, np.int8)]
    expected = np.tile(np.where(np.arange(512) < columns, 1, -1).astype(np.int8), (64, 1))
    assert_same(run(compiled(source), [*inputs, columns], level), expected)


@everywhere
def test_offsets_past_32_bits(level):
    # The pages between the rows are never touched, so they take no memory.
    a = np.zeros((3, 2**29 + 8), bfloat16)[:, :64]
    small, b = Matmul(3, 64, 64).inputs()
    a[...] = small
    program = compiled(Matmul(0, 0, 0, dynamic="mnk").source, tile=(64, 64, 64), blocks=1)
    assert_same(run(program, [a, b], level), Matmul(3, 64, 64).expected([small, b]))


@everywhere
def test_an_f32_matmul_stays_f32(level):
    square = "tensor<64x64xf32>"
    source = f"""
      func.func @edge(%a: {square}, %b: {square}, %c: {square}) -> {square} {{
        %d = linalg.matmul ins(%a, %b : {square}, {square}) outs(%c : {square}) -> {square}
        func.return %d : {square}
      }}"""
    a = np.full((64, 64), 1 + 2**-12, np.float32)
    assert_same(run(compiled(source), [a, np.eye(64, dtype=np.float32), np.zeros_like(a)], level), a)


BATCH = 65538
BATCHED = function(
    "(%a: !tile.view<?x16x16xf16>) -> !tile.view<?x16x16xf16>",
    """
    %batch = tile.dim %a, 0
    %c = host.alloc (%batch) : !tile.view<?x16x16xf16>
    tile.grid "batched" (%i, %j, %g) to (%c1, %c1, %batch) step (%c1, %c1, %c1) {
      %t = tile.load %a[%g, %i, %j] axes [1, 2] : !tile.reg<16x16xf16>
      %square = tile.matmul %t, %t : !tile.reg<16x16xf32>
      %narrow = tile.convert %square : !tile.reg<16x16xf16>
      tile.store %narrow, %c[%g, %i, %j] axes [1, 2]
    }
    func.return %c : !tile.view<?x16x16xf16>""",
)


def test_a_grid_with_an_axis_past_65535_is_launched_along_x():
    (launch,) = compiled(BATCHED).launches(np.ones((BATCH, 16, 16), np.float16))
    assert launch.grid[0] > 1 and set(launch.grid[1:]) <= {1}


@pytest.mark.gpu
def test_a_grid_with_an_axis_past_65535():
    ones = np.ones((BATCH, 16, 16), np.float16)
    assert (run(compiled(BATCHED), [ones], "gpu") == 16).all()


@everywhere
@pytest.mark.parametrize(("format", "dtype"), [("f32", np.float32), ("f16", np.float16), ("bf16", bfloat16)])
def test_max_keeps_a_nan_and_maxnum_drops_it(format, dtype, level):
    source = function(
        f"(%x: !tile.view<6x3x{format}>) -> !tile.view<6x2x{format}>",
        f"""
        %y = host.alloc () : !tile.view<6x2x{format}>
        tile.grid "extremes" (%i) to (%c1) step (%c1) {{
          %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<6x3x{format}>
          %kept = tile.reduce max %t axis 1 : !tile.reg<6x1x{format}>
          %dropped = tile.reduce maxnum %t axis 1 : !tile.reg<6x1x{format}>
          tile.store %kept, %y[%c0, %c0] axes [0, 1]
          tile.store %dropped, %y[%c0, %c1] axes [0, 1]
        }}
        func.return %y : !tile.view<6x2x{format}>""",
    )
    x = np.array(list(itertools.permutations([np.nan, 6, 8])), dtype)
    assert_same(run(compiled(source), [x], level), np.array([[np.nan, 8]] * 6, dtype))


STAGED = function(
    "(%y: !tile.view<64x64xf16>, %trips: index) -> !tile.view<64x64xf16>",
    """
    %map = async_copy.tensor_map %y : !async_copy.map<64x64xf16>
    host.launch "fives" blocks %c1 warps 4 {
      %staged = tile.alloc "staged" : !tile.shared<64x64xf16, panels 128 along 1>
      %five = arith.constant 5.0 : f16
      %fives = tile.splat %five : !tile.reg<64x64xf16>
      tile.write %fives, %staged[%c0, %c0]
      scf.for %k = %c0 to %trips step %c1 {
        async_copy.fence
      }
      async_copy.fence // always
      warp.sync role
      async_copy.store %staged[%c0, %c0] into %map[%c0, %c0]
      async_copy.commit stores
      async_copy.wait stores pending 0
    }
    func.return %y : !tile.view<64x64xf16>""",
)


def filled(value):
    return np.full((64, 64), value, np.float16)


@from_async
def test_threads_fill_a_tile_and_tma_stores_it(level):
    assert_same(run(compiled(STAGED), [filled(np.nan), 0], level), filled(5))


@checked
def test_a_proxy_fence_in_a_loop_of_no_trips_does_not_count(level):
    program = compiled(STAGED.replace("async_copy.fence // always", ""))
    assert (run(program, [filled(np.nan), 1], level) == 5).all()
    with pytest.raises(wl.RaceError, match="missing proxy fence"):
        run(program, [filled(np.nan), 0], level)


PEERS = function(
    "(%y: !tile.view<32xi32>) -> !tile.view<32xi32>",
    """
    host.launch "peers" blocks %c2 warps 1 cluster 2 {
      %box = tile.alloc "box" : !tile.shared<32xi32>
      %zero = arith.constant 0 : i32
      %rank = warp.rank
      %first = arith.cmpi eq, %rank, %zero : i32
      scf.if %first {
        %answer = arith.constant 42 : i32
        %answers = tile.splat %answer : !tile.reg<32xi32>
        tile.write %answers, %box[%c0]
      }
      warp.cluster_arrive
      warp.cluster_wait
      scf.if %first {
      } else {
        %read = tile.read %box[%c0] from %zero : !tile.reg<32xi32>
        tile.store %read, %y[%c0] axes [0]
      }
      warp.cluster_arrive warp.cluster_wait
    }
    func.return %y : !tile.view<32xi32>""",
)


@from_async
def test_a_block_stays_for_a_peer_that_reads_it_late(level):
    assert (run(compiled(PEERS), [np.zeros(32, np.int32)], level) == 42).all()


@checked
def test_a_block_that_does_not_stay_is_reported(level):
    program = compiled(PEERS.replace("warp.cluster_arrive warp.cluster_wait", ""))
    with pytest.raises(wl.RaceError, match="may exit while a peer"):
        run(program, [np.zeros(32, np.int32)], level)
