"""The `async` level on hand-written kernels: each runs clean, and is reported with one line changed."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl
from warploom.dialects.reader import read
from warploom.interpreter import run

SHARED = "!tile.shared<64x64xbf16, panels 128 along 1>"
SUMS = "!tile.reg<64x64xf32>"


def held(warps):
    """A 64 x 64 tile whose rows go to the warps by these digits."""
    layout = f"reg = [2:d1*1, 16:d0*1], lane = [32:d1*2], warp = [{warps}]"
    return f"!tile.reg<64x64xbf16, #tile.layout<{layout}>>"


BANDS, SWAPPED_BANDS = held("4:d0*16"), held("2:d0*32, 2:d0*16")
X = np.random.default_rng(0).integers(-1, 2, (64, 64)).astype(bfloat16)
EXACT = X.astype(np.float32)


def launch(body, words="blocks %c1 warps 4 shared 16448"):
    """Run a kernel that has two shared tiles and two barriers. It reads %x and writes %y."""
    text = f"""
      func.func @f(%x: !tile.view<64x64xbf16>) -> !tile.view<64x64xbf16> {{
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %c2 = arith.constant 2 : index
        %c3 = arith.constant 3 : index
        %zero = arith.constant 0 : i32
        %one = arith.constant 1 : i32
        %y = host.alloc () : !tile.view<64x64xbf16>
        %x_map = async_copy.tensor_map %x : !async_copy.map<64x64xbf16>
        %y_map = async_copy.tensor_map %y : !async_copy.map<64x64xbf16>
        %y_bands = async_copy.tensor_map %y : !async_copy.map<16x64xbf16>
        host.launch "k" {words} {{
          %ring = tile.alloc "ring" slots 2 offset 0 : {SHARED}
          %bars = mbarrier.alloc "bars" slots 2 offset 16384
          {body}
        }}
        func.return %y : !tile.view<64x64xbf16>
      }}"""
    return run(read(text), [X])[0].astype(np.float32)


def changed(body, old, new=""):
    assert body.count(old) == 1
    return body.replace(old, new)


EXCHANGE = f"""
  %t = tile.load %x[%c0, %c0] axes [0, 1] : {BANDS}
  tile.write %t, %ring[%c0, %c0]
  warp.sync role
  %u = tile.read %ring[%c0, %c0] : {SWAPPED_BANDS}
  tile.store %u, %y[%c0, %c0] axes [0, 1]"""

STAGED_STORE = f"""
  %t = tile.load %x[%c0, %c0] axes [0, 1] : {BANDS}
  tile.write %t, %ring[%c0, %c0]
  async_copy.fence
  warp.sync role
  async_copy.store %ring[%c0, %c0] into %y_map[%c0, %c0]
  async_copy.commit stores
  async_copy.wait stores pending 0"""
BANDED_STORE = changed(changed(STAGED_STORE, "role", "warp"), "%y_map[%c0, %c0]", "%y_bands[%c0, %c0] banded")

FETCH = """
  async_copy.fetch %x[%c0, %c0] axes [0, 1] into %ring pieces 16
  async_copy.commit fetches
  async_copy.wait fetches pending 0
  warp.sync role
  tile.flush %ring into %y[%c0, %c0] axes [0, 1]"""

HANDOVER = """
  mbarrier.init %bars arrivals 64
  warp.sync role
  warp.role "load" warps 2 {
    async_copy.fetch %x[%c0, %c0] axes [0, 1] into %ring pieces 16
    async_copy.arrive %bars[%zero]
  }
  warp.role "store" warps 2 {
    mbarrier.wait %bars[%zero] parity %zero
    tile.flush %ring into %y[%c0, %c0] axes [0, 1]
  }"""


@pytest.mark.parametrize("body", [EXCHANGE, STAGED_STORE, BANDED_STORE, FETCH, HANDOVER])
@pytest.mark.parametrize("finished", ["shared 16448", ""])
def test_copies(body, finished):
    np.testing.assert_array_equal(launch(body, f"blocks %c1 warps 4 {finished}"), EXACT)


def test_a_warp_reads_its_own_part_back_without_a_barrier():
    np.testing.assert_array_equal(
        launch(changed(changed(EXCHANGE, "role", "warp"), SWAPPED_BANDS, BANDS)), EXACT
    )


@pytest.mark.parametrize(
    ("body", "old", "new", "report"),
    [
        (EXCHANGE, "role", "warp", r"race on byte \d+ of ring.*tile.write.*warp 2.*tile.read.*warp 1"),
        (EXCHANGE, "tile.write %t, %ring[%c0, %c0]", "", "nothing has written"),
        (EXCHANGE, "tile.read %ring[%c0, %c0]", "tile.read %ring[%c1, %c0]", "out of bounds"),
        (STAGED_STORE, "async_copy.fence", "", "missing proxy fence"),
        (STAGED_STORE, "role", "warp", "race on"),
        (STAGED_STORE, "pending 0", "pending 1", "may exit while an asynchronous operation"),
        (STAGED_STORE, "%y_map[%c0, %c0]", "%y_map[%c0, %c1]", "TMA would fault"),
        (STAGED_STORE, "store %ring[%c0, %c0]", "store %ring[%c1, %c0]", "out of bounds"),
        (BANDED_STORE, "warp.sync warp", "", "race between lanes.*tile.write.*async_copy.store"),
        (BANDED_STORE, "pending 0", "pending 0 tile.write %t, %ring[%c0, %c0]", "race between lanes"),
        (FETCH, "async_copy.commit fetches", "", "commit the cp.async"),
        (FETCH, "role", "warp", "race on"),
        (FETCH, "%x[%c0, %c0]", "%x[%c0, %c1]", "misaligned"),
        (HANDOVER, "arrivals 64", "arrivals 96", r"deadlock.*\(store\).*bars\[0\].*64 of 96 arrivals"),
        (HANDOVER, "arrivals 64", "arrivals 32", "wrong arrival count"),
        (HANDOVER, "arrive %bars[%zero]", "arrive %bars[%one]", "deadlock"),
        (HANDOVER, "parity %zero", "parity %one", "phase"),
    ],
)
def test_faulty_copies(body, old, new, report):
    with pytest.raises(wl.CheckError, match=re.compile(report, re.DOTALL)):
        launch(changed(body, old, new))


def test_two_blocks_write_one_element():
    with pytest.raises(wl.RaceError, match="two blocks write it"):
        launch(EXCHANGE, "blocks %c2 warps 4 shared 16448")


def test_an_unfinished_launch_has_no_races_but_can_deadlock():
    np.testing.assert_array_equal(launch(changed(FETCH, "warp.sync role"), "blocks %c1 warps 4"), EXACT)
    with pytest.raises(wl.DeadlockError, match="64 of 96 arrivals"):
        launch(changed(HANDOVER, "arrivals 64", "arrivals 96"), "blocks %c1 warps 4")


# Three times: sum += convert(load) @ x, with the left operand in registers.
MMAS = f"""
  tile.fetch %x[%c0, %c0] axes [0, 1] into %ring
  async_copy.fence
  warp.sync role
  %right = mma.descriptor %ring : !mma.descriptor<64x64xbf16>
  %nothing = arith.constant 0.0 : f32
  %zeros = tile.splat %nothing : {SUMS}
  %total = scf.for %k = %c0 to %c3 step %c1 iter_args(%sum = %zeros) -> ({SUMS}) {{
    %left = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xbf16>
    mma.fence
    %next = mma.wgmma %left, %right plus %sum : {SUMS}
    mma.commit
    mma.wait pending 0 // inside
    scf.yield %next : {SUMS}
  }}
  mma.wait pending 0 // after
  %narrow = tile.convert %total : !tile.reg<64x64xbf16>
  tile.store %narrow, %y[%c0, %c0] axes [0, 1]"""
OVERLAPPED = changed(changed(MMAS, "wgmma %left", "wgmma %right"), "0 // inside", "1")
AFRESH = changed(
    changed(MMAS, "%left, %right plus %sum", "%right, %right"),
    "scf.yield %next",
    f"%added = tile.elementwise add %sum, %next : {SUMS}\nscf.yield %added",
)


@pytest.mark.parametrize("body", [MMAS, OVERLAPPED, AFRESH])
def test_matmuls(body):
    np.testing.assert_array_equal(launch(body), 3 * EXACT @ EXACT)


@pytest.mark.parametrize(
    ("body", "old", "new", "report"),
    [
        (MMAS, "async_copy.fence", "", "missing proxy fence"),
        (MMAS, "0 // inside", "1", r"%left, in the next iteration of its loop, is touched.*tile.load"),
        (OVERLAPPED, "0 // after", "1", "accumulator %total is touched.*tile.convert"),
        (OVERLAPPED, "plus %sum", "", "%next, in the next iteration of its loop, is touched"),
        (OVERLAPPED, "mma.commit", "", "in flight"),
        (OVERLAPPED, "mma.fence", "", "first MMA"),
        (changed(MMAS, "mma.fence"), "%total =", "mma.fence\n%total =", "operand %left is written after"),
        (changed(AFRESH, "mma.fence"), "%total =", "mma.fence\n%total =", "last result is read after"),
        (
            changed(OVERLAPPED, "mma.fence"),
            "%zeros =",
            "mma.fence\n%zeros =",
            "accumulator %sum is touched after",
        ),
    ],
)
def test_faulty_matmuls(body, old, new, report):
    with pytest.raises(wl.RaceError, match=re.compile(report, re.DOTALL)):
        launch(changed(body, old, new))


# Block 0 puts x in its shared memory and has no more to do; block 1 reads it from there.
PEERS = f"""
  %rank = warp.rank
  %first = arith.cmpi eq, %rank, %zero : i32
  scf.if %first {{
    tile.fetch %x[%c0, %c0] axes [0, 1] into %ring
  }}
  warp.cluster_arrive // ready
  warp.cluster_wait
  scf.if %first {{
  }} else {{
    %t = tile.read %ring[%c0, %c0] from %zero : {BANDS}
    tile.store %t, %y[%c0, %c0] axes [0, 1]
  }}
  warp.cluster_arrive warp.cluster_wait"""
CLUSTER = "blocks %c2 warps 4 cluster 2 shared 16448"


def test_a_block_stays_while_a_peer_reads_its_shared_memory():
    np.testing.assert_array_equal(launch(PEERS, CLUSTER), EXACT)
    with pytest.raises(wl.RaceError, match="block 0 may exit while a peer"):
        launch(changed(PEERS, "warp.cluster_arrive warp.cluster_wait"), CLUSTER)
    with pytest.raises(wl.RaceError, match="race on"):
        launch(changed(PEERS, "// ready", "relaxed"), CLUSTER)


def test_register_budgets_must_add_up():
    roles = 'warp.role "load" warps 4 registers 40 {{}} warp.role "compute" warps 8 registers {} {{}}'
    launch(roles.format(232), "blocks %c1 warps 12 shared 16448")
    with pytest.raises(wl.DeadlockError, match="register budget of 240 cannot be met"):
        launch(roles.format(240), "blocks %c1 warps 12 shared 16448")


@pytest.mark.parametrize(
    ("ops", "report"),
    [
        ("warp.take_turn", "nothing starts or passes"),
        ("warp.start_turns warp.take_turn warp.take_turn", "nothing starts or passes"),
        ("warp.start_turns warp.take_turn", "not passed on by the end of the kernel"),
        ("warp.start_turns warp.take_turn warp.sync role warp.pass_turn", "not passed on by warp.sync"),
        ("warp.start_turns warp.pass_turn", "does not hold it"),
    ],
)
def test_ping_pong(ops, report):
    launch("warp.start_turns" + " warp.take_turn warp.pass_turn" * 2, "blocks %c1 warps 8 shared 16448")
    with pytest.raises(wl.CheckError, match=report):
        launch(ops, "blocks %c1 warps 8 shared 16448")


PRODUCE = f"""
  %in = channel.acquire %tiles as producer
  %filled = tile.slot %ring[%in] : {SHARED}
  tile.fetch %x[%c0, %c0] axes [0, 1] into %filled
  channel.release %tiles[%in] as producer"""
CONSUME = f"""
  %out = channel.acquire %tiles as consumer
  %read = tile.slot %ring[%out] : {SHARED}
  %square = tile.matmul %read, %read : {SUMS}
  %narrow = tile.convert %square : !tile.reg<64x64xbf16>
  tile.store %narrow, %y[%c0, %c0] axes [0, 1]
  channel.release %tiles[%out] as consumer"""
CHANNEL = '%tiles = channel.create "tiles" depth 2 over (%ring)\n'


def thrice(body):
    return f"scf.for %k = %c0 to %c3 step %c1 {{ {body}\n}}"


def test_channels_before_and_after_the_roles_are_split():
    split = (
        f'warp.role "use" warps 2 {{ {thrice(CONSUME)} }} warp.role "load" warps 2 {{ {thrice(PRODUCE)} }}'
    )
    for body in thrice(PRODUCE + CONSUME), split:
        np.testing.assert_array_equal(launch(CHANNEL + body), EXACT @ EXACT)
    with pytest.raises(wl.DeadlockError, match="as the producer for slot 0 of the channel tiles"):
        launch(CHANNEL + changed(split, "channel.release %tiles[%out] as consumer"))
