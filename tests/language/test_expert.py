"""The `async` level written in Python, and the checker's verdict on mistakes in it."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom import expert

from ..support.ptxas import assemble

bf16 = ml_dtypes.bfloat16
EXAMPLE = Path(__file__).parents[2] / "examples" / "expert_matmul.py"


@pytest.fixture(scope="module")
def matmul():
    return runpy.run_path(str(EXAMPLE))["matmul"]


@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(264, 264, 328, np.float32), (8, 8, 8, bf16)])
def test_the_example(run, matmul, m, n, k, dtype):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(bf16) for shape in [(m, k), (k, n)])
    c = np.full((m, n), np.nan, dtype)
    run(matmul, a, b, c)
    assert_array_equal(c.astype(float), a.astype(float) @ b.astype(float))


def test_the_example_assembles_and_refuses_what_tma_cannot_copy(matmul):
    a = np.zeros((64, 64), bf16)
    program = matmul.compile(a, a, a.copy())
    assemble(program.ptx)
    with pytest.raises(wl.ArgumentError, match="TMA needs an array"):
        program(a[:, 1:], a[1:], a.copy())


@wl.kernel
def fill_and_store(out, rounds, FENCED: wl.Const):
    with expert.launch(1, warps=4):
        buffer = expert.shared("fives", (16, 32), out.dtype)
        buffer.store((0, 0), wl.full((16, 32), 5))
        for _ in range(rounds):
            expert.fence("proxy")
        if FENCED:
            expert.fence("proxy")
        expert.sync()
        expert.store(buffer, out, (0, 0))
        expert.commit("stores")
        expert.wait("stores")


def test_a_proxy_fence_lies_on_every_path(run):
    out = np.zeros((16, 32), np.int32)
    run(fill_and_store, out, 0, True)
    assert (out == 5).all()


def test_a_missing_proxy_fence_is_a_race_at_the_users_line():
    with pytest.raises(wl.RaceError, match=r"test_expert.py:\d+"):
        fill_and_store(np.zeros((16, 32), np.int32), 0, False)


@wl.kernel
def read_from_a_peer(out, OUTLIVES: wl.Const):
    with expert.launch(2, warps=1, cluster=2):
        mailbox = expert.shared("mailbox", 1, wl.i32)
        mailbox.store(0, wl.full(1, 42 + expert.rank()))
        expert.sync("cluster")
        if expert.rank() == 1:
            out.store(0, mailbox.load(peer=0))
        if OUTLIVES:
            expert.sync("cluster")


def test_a_block_outlives_its_peers_reads(run):
    out = np.zeros(1, np.int32)
    run(read_from_a_peer, out, True)
    assert out == 42


def test_a_block_that_exits_too_early_is_reported():
    with pytest.raises(wl.CheckError, match="exit"):
        read_from_a_peer(np.zeros(1, np.int32), False)


def test_copies_to_shared_and_a_transposed_operand(run):
    @wl.kernel
    def gram(x, out):
        with expert.launch(1, warps=4):
            rows, landed = (
                expert.shared("rows", (64, 32), x.dtype),
                expert.barriers("landed", 1, arrivals=128),
            )
            expert.sync()
            expert.fetch(x, (0, 0), rows, pieces=8)
            landed[0].arrive_after_fetches()
            landed[0].wait(0)
            expert.fence("proxy")
            expert.sync()
            left = rows.load()
            expert.fence("mma")
            product = expert.mma(left, rows.T)
            expert.commit("mma")
            expert.wait("mma")
            out.store((0, 0), product)

    x, out = np.random.default_rng(0).integers(-2, 3, (60, 28)).astype(np.float16), np.zeros((60, 60), "f")
    run(gram, x, out)
    assert_array_equal(out, x @ x.T)


def test_a_wait_for_nothing_is_a_deadlock():
    @wl.kernel
    def stuck():
        with expert.launch(1, warps=1):
            never = expert.barriers("never", 1, arrivals=1)
            expert.sync()
            never[0].wait(0)

    with pytest.raises(wl.DeadlockError, match="never"):
        stuck()


def outside_a_launch(x):
    expert.sync()


def code_after_a_role(x):
    with expert.launch(1, warps=2):
        with expert.role("first", warps=1):
            x[0, 0] = 1
        x[0, 1] = 1


def value_from_another_role(x):
    with expert.launch(1, warps=2):
        with expert.role("first", warps=1):
            t = x.load((0, 0), (8, 8))
        with expert.role("second", warps=1):
            x.store((0, 0), t)


def view_of_a_block(x):
    with expert.launch(1, warps=1):
        expert.store(expert.shared("s", (8, 8), x.dtype), x[wl.program_id(0) :], (0, 0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (outside_a_launch, "only inside `with expert.launch"),
        (code_after_a_role, "followed only by roles"),
        (value_from_another_role, "`t` is assigned inside the role"),
        (view_of_a_block, "only views that the host knows"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(wl.CompileError, match=message):
        wl.kernel(function)(np.zeros((8, 8), np.float32))
