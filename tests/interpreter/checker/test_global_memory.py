"""Which bytes of global memory a launch may write, and who wrote them."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from warploom.errors import RaceError
from warploom.interpreter.checker import (
    READ,
    UPDATE,
    WRITE,
    CheckedCluster,
    CheckedLaunch,
    GlobalMemory,
    Site,
    Units,
    WorkTile,
    address_of,
)
from warploom.interpreter.checker.regions import Footprint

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


def launch_on(*arrays, warps=1):
    return CheckedLaunch(warps=warps, memory=GlobalMemory(arrays, arrays))


def write(launch, block, array, offsets, width):
    cluster, addresses = CheckedCluster(launch, block), address_of(array) + np.array(offsets)
    actor = cluster.actor(*cluster.blocks[0].warps)
    launch.addressed.write(actor, addresses, np.ones((len(offsets), width), np.uint8), SITE)


@pytest.mark.parametrize("start", [0, 2**23])
def test_blocks_conflict_only_on_the_very_same_byte(start):
    array = np.zeros(start + 64, np.uint8)
    launch = launch_on(array)
    write(launch, 0, array, [0, start + 16], 16)
    write(launch, 1, array, [start + 32], 1)
    write(launch, 2, array, [start + 33], 1)
    with pytest.raises(RaceError, match=rf"byte {start + 31} .*\n.*block 0\n.*block 3"):
        write(launch, 3, array, [start + 34, start + 31], 1)


def test_one_access_may_span_several_arrays():
    first, second = np.zeros(4, np.uint8), np.zeros(4, np.uint8)
    launch = launch_on(first, second)
    write(launch, 0, first, [1, address_of(second) - address_of(first) + 2], 1)
    assert (first.tolist(), second.tolist()) == ([0, 1, 0, 0], [0, 0, 1, 0])


@pytest.mark.parametrize("first", ["read", "write"])
@pytest.mark.parametrize("second", ["read", "write"])
@pytest.mark.parametrize("ordered", [False, True])
def test_two_warps_need_an_order_unless_both_read(first, second, ordered):
    array = np.zeros(64, np.uint8)
    launch = launch_on(array, warps=2)
    cluster, addresses = CheckedCluster(launch, 0), address_of(array) + np.array([8])
    warps, barrier = cluster.blocks[0].warps, cluster.timelines.new_clock()

    def access(verb, warp):
        width_or_data = 1 if verb == "read" else np.ones((1, 1), "u1")
        getattr(launch.addressed, verb)(cluster.actor(warp), addresses, width_or_data, SITE)

    access(first, warps[0])
    if ordered:
        warps[0].release(barrier)
        warps[1].acquire(barrier)
    if ordered or first == second == "read":
        access(second, warps[1])
    else:
        with pytest.raises(RaceError, match=rf"byte 8 .*\n  {first}: .*warp 0.*\n  {second}, .*warp 1"):
            access(second, warps[1])


def random_place(dice, memory):
    """A strided view of `memory` or some scattered units of it, and the offsets of its bytes."""
    size = int(dice.choice([1, 2, 4]))
    elements, offsets = memory.view(f"u{size}"), np.arange(memory.size).reshape(-1, size)
    if dice.random() < 0.2:
        chosen = offsets[dice.integers(len(offsets), size=3)]
        return Units(address_of(memory) + chosen[:, 0], size), chosen.ravel()
    columns = int(dice.choice([8, 24, len(elements)]))
    shape = len(elements) // columns, columns
    starts = [int(dice.integers(extent)) // 4 * 4 for extent in shape]
    window = tuple(slice(x, x + int(dice.choice([1, 4, 8])), int(dice.choice([1, 1, 3]))) for x in starts)
    view = elements.reshape(shape)[window][:: int(dice.choice([1, -1]))]
    return view.T if dice.random() < 0.5 else view, offsets.reshape(*shape, size)[window].ravel()


@pytest.mark.parametrize("seed", range(4))
def test_the_first_race_is_that_of_a_model_with_a_set_for_each_byte(seed):
    dice = np.random.default_rng(seed)
    for _ in range(100):
        array, seen = np.zeros(1536, np.uint8), [set() for _ in range(1536)]
        memory = GlobalMemory([array], [array])
        blocks = [WorkTile(memory.numbers, number, [number]) for number in range(3)]
        block, (place, offsets), races = 0, random_place(dice, array), False
        while not races:
            if dice.random() < 0.7:
                block, (place, offsets) = int(dice.integers(3)), random_place(dice, array)
            kind = [READ, READ, UPDATE, WRITE][dice.integers(4)]
            earlier = set().union(*(seen[offset] for offset in offsets))
            races = any(other != block and (did != kind or kind == WRITE) for other, did in earlier)
            with pytest.raises(RaceError) if races else nullcontext():
                memory.note(blocks[block], kind, SITE, place, function="add" if kind == UPDATE else "")
            for offset in offsets:
                seen[offset].add((block, kind))


def test_a_history_outgrows_sixteen_bits():
    array = np.zeros(2**16 + 8, np.uint8)
    memory = GlobalMemory([array], [array])
    first, second, third = (WorkTile(memory.numbers, number, [number]) for number in range(3))
    for offset in range(2**16 + 8):
        memory.note(first if offset < 2**16 else second, WRITE, SITE, array[offset : offset + 1])
    with pytest.raises(RaceError, match=r"byte 65540 .*\n  write: .*block 1"):
        memory.note(third, READ, SITE, array[65540:65541])
