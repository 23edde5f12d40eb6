"""Data-dependent work tiles are scheduled dynamically, and the arms of a branch share a ring buffer."""

import re

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import host, mbarrier
from warploom.dialects.reader import read
from warploom.interpreter import run as interpret

from ..support.matmuls import assert_same, run
from ..support.ptxas import assemble

LEVELS = ["async", "ptx", pytest.param("gpu", marks=pytest.mark.gpu)]


@wl.kernel
def prefixes(a, b, depths, WIDTH: wl.Const = 32):
    """Each 64 rows have their own extent of K. A negative one asks for `WIDTH` columns, not 64."""
    c = wl.empty((a.shape[0], 64), wl.f32, zeroed=True)
    for i in wl.grid(a.shape[0], step=64):
        depth = depths.load(i // 64)
        if depth >= 0:
            c.store((i, 0), product(a, b, i, depth, 64))
        else:
            c.store((i, 0), product(a, b, i, -depth, WIDTH))
    return c


def product(a, b, i, depth, width):
    acc = 0
    for k in range(0, depth, 32):
        acc += a.load((i, k), (64, 32)) @ b.load((k, 0), (32, width))
    return acc


def case(depths):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in [(64 * len(depths), 96), (96, 64)])
    expected = np.zeros((len(a), 64), np.float32)
    for rows, left, depth in zip(np.split(expected, len(depths)), np.split(a, len(depths)), depths):
        width = 64 if depth >= 0 else 32
        rows[:, :width] = left[:, : abs(depth)].astype(np.float32) @ b[: abs(depth), :width]
    return [a, b, np.array(depths, np.int32)], expected


@pytest.fixture(scope="module")
def program():
    return prefixes.compile(*case([0])[0], arch="sm_90a", blocks=2, stages=2)


def test_the_work_tiles_are_scheduled_dynamically_and_the_arms_have_one_ring(program):
    fast = program.ir("async").split("host.launch")[1]
    assert "tile.atomic add" in fast
    assert re.findall(r'mbarrier.alloc "(\w+)_full"', fast) == ["a_b", "claims"]
    assemble(program.ptx)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("depths", [[96], [96, -32, 0, 0, -96, 32, -64, 64, 0]])
def test_every_work_tile_runs_once_in_every_call(program, depths, level):
    arguments, expected = case(depths)
    for _ in range(2):
        assert_same(run(program, arguments, level), expected)


@pytest.mark.gpu
def test_many_blocks_take_work_at_once():
    arguments, expected = case(np.random.default_rng(0).integers(-3, 4, 3000) * 32)
    assert_same(run(prefixes.compile(*arguments), arguments, "gpu"), expected)


@wl.kernel
def either_output(a, b, c, d, STEP: wl.Const):
    for i in wl.grid(4):
        acc = 0
        for k in range(0, a.shape[1], 64):
            acc += b.T.load((0, k), (256, 64)) @ a.T.load((k, i * 136), (64, 136))
        if i % 2 == 0:
            c.store((i * 136, 0), acc.T)
        else:
            d[i * 136 : (i + 1) * 136 : STEP].store((0, 0), acc.T)
    return c, d


@pytest.mark.parametrize(("step", "dtype"), [(1, np.float16), (2, np.float16), (1, np.float32)])
def test_staging_takes_no_stage_whichever_way_the_arms_store(step, dtype):
    a, b, c = (np.zeros(shape, np.float16) for shape in [(544, 128), (128, 256), (544, 256)])
    fast = either_output.compile(a, b, c, c.astype(dtype), step, arch="sm_90a").ir("async").split("launch")[1]
    assert 'tile.alloc "b" slots 4' in fast and "remarks" not in fast


@pytest.mark.parametrize("level", ["async", "ptx"])
def test_threads_copy_out_through_the_buffer_of_the_other_arm_s_tma(level):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in [(544, 64), (64, 256)])
    arguments = [a, b, *np.zeros((2, 544, 256), np.float16)]
    program = either_output.compile(*arguments, 2, arch="sm_90a", blocks=1, cluster=1)
    fast = program.ir("async").split("launch")[1]
    assert fast.count('tile.alloc "staging"') == 1 and "tile.flush" in fast and "async_copy.store" in fast
    c, d = run(program, arguments, level)
    whole, expected = a @ b, np.zeros((2, 544, 256), np.float16)
    expected[0, :136], expected[0, 272:408] = whole[:136], whole[272:408]
    expected[1, 136:272:2], expected[1, 408::2] = whole[136:204], whole[408:476]
    assert_same(np.stack([c, d]), expected)


def test_the_checker_sees_a_scheduler_response_that_is_read_too_soon(program):
    module = read(program.ir("async"))
    launch = next(op for op in module.walk() if isinstance(op, host.LaunchOp))
    *_, wait = (
        op
        for op in launch.walk()
        if isinstance(op, mbarrier.WaitOp) and op.barriers.owner.label.data == "claims_full"
    )
    wait.detach()
    wait.erase()
    with pytest.raises(wl.CheckError, match="claims"):
        interpret(module, case([96, 32, 32])[0])
