"""Which bytes of global memory a launch may write, and who wrote them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from warploom.errors import RaceError
from warploom.interpreter.checker import Cluster, Launch, Site, address_of
from warploom.interpreter.checker.global_memory import PAGE_BYTES, Footprint

SITE = Site("store", "kernel.py:1:1")

VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "padded rows": lambda x: x[:, :, :5],
    "padded planes": lambda x: x[:, :3],
    "stepped and reversed": lambda x: x[::-2, 1:, ::3],
    "broadcast": lambda x: as_strided(x, (3, 4, 5), (0, 16, 2)),
    "planes that abut": lambda x: as_strided(x, (3, 2, 3), (22, 16, 2)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_footprint_is_exactly_the_elements(name):
    whole = np.zeros((4, 6, 8), np.uint16)
    view = VIEWS[name](whole)
    view[...] = 1
    addresses = address_of(whole) + 2 * np.arange(whole.size)
    assert Footprint(view).holds(addresses, 2).tolist() == (whole.ravel() == 1).tolist()


def write(launch, block, array, offsets, width):
    (warp,) = Cluster(launch, block).blocks[0].warps
    addresses = address_of(array) + np.array(offsets)
    launch.memory.write(warp, addresses, np.ones((len(offsets), width), np.uint8), SITE)


@pytest.mark.parametrize("start", [0, 2 * PAGE_BYTES])
def test_blocks_conflict_only_on_the_very_same_byte(start):
    array = np.zeros(start + 64, np.uint8)
    launch = Launch(warps=1, arrays=[array])
    write(launch, 0, array, [0, start + 16], 16)
    write(launch, 1, array, [start + 32], 1)
    write(launch, 2, array, [start + 33], 1)
    with pytest.raises(RaceError, match=rf"byte {start + 31} .*\n.*block 0\n.*block 3"):
        write(launch, 3, array, [start + 34, start + 31], 1)


def test_one_access_may_span_several_arrays():
    first, second = np.zeros(4, np.uint8), np.zeros(4, np.uint8)
    launch = Launch(warps=1, arrays=[first, second])
    write(launch, 0, first, [1, address_of(second) - address_of(first) + 2], 1)
    assert (first.tolist(), second.tolist()) == ([0, 1, 0, 0], [0, 0, 1, 0])


@pytest.mark.parametrize("first", ["read", "write"])
@pytest.mark.parametrize("second", ["read", "write"])
@pytest.mark.parametrize("ordered", [False, True])
def test_two_warps_need_an_order_unless_both_read(first, second, ordered):
    array = np.zeros(64, np.uint8)
    launch = Launch(warps=2, arrays=[array])
    cluster, addresses = Cluster(launch, 0), address_of(array) + np.array([8])
    warps, barrier = cluster.blocks[0].warps, cluster.timelines.new_clock()

    def access(verb, warp):
        getattr(launch.memory, verb)(warp, addresses, 1 if verb == "read" else np.ones((1, 1), "u1"), SITE)

    access(first, warps[0])
    if ordered:
        warps[0].release(barrier)
        warps[1].acquire(barrier)
    if ordered or first == second == "read":
        access(second, warps[1])
    else:
        with pytest.raises(RaceError, match=rf"byte 8 .*\n  {first}: .*warp 0.*\n  {second}, .*warp 1"):
            access(second, warps[1])
