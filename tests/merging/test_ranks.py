"""Signals and waits between GPUs, checked by running several ranks at once in the interpreter."""

import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom.frontend.parallel import python_running
from warploom.interpreter.ranks import concurrent_ranks

from ..support.graphs import THOROUGH
from ..support.ptxas import assemble

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reduce_scatter.py"))


@pytest.mark.parametrize("level", ["tile", "async", *["ptx"] * THOROUGH])
def test_four_ranks_add_up_a_matmul(level):
    EXAMPLE["simulate"](ranks=4, rows=72, columns=136, depth=64, level=level)


@wl.kernel
def relay(box, flag, next_box, next_flag, rank, SCOPE: wl.Const = "system"):
    for _ in wl.grid(1):
        flag.wait(0, min(rank, 1), scope=SCOPE)
        if rank < 2:
            next_box.store(0, box.load(0, 256) + 1)
            next_flag.signal(0, scope=SCOPE)


def run_relay(level, scope, ranks=(2, 1, 0)):
    boxes, flags = [np.zeros(256, np.int32) for _ in range(3)], [np.zeros(1, np.int32) for _ in range(3)]
    program = relay.compile(boxes[0], flags[0], boxes[1], flags[1], 0, SCOPE=scope)
    with concurrent_ranks():
        for rank in ranks:
            peer = (rank + 1) % 3
            program.interpret(boxes[rank], flags[rank], boxes[peer], flags[peer], rank, level=level)
    return program, boxes[2]


@pytest.mark.parametrize("level", ["tile", "async", "ptx"])
def test_only_system_scope_orders_two_ranks(level):
    program, last = run_relay(level, "system")
    assert (last == 2).all() and "red.release.sys" in program.ptx and "ld.acquire.sys" in program.ptx
    with pytest.raises(wl.RaceError):
        run_relay(level, "gpu")
    with pytest.raises(wl.DeadlockError):
        run_relay(level, "system", ranks=(2, 1))


def test_system_scope_assembles_and_other_scopes_are_refused():
    assemble(run_relay("tile", "system")[0].ptx)
    with pytest.raises(wl.CompileError, match=r'test_ranks\.py:\d+.*"gpu" or "system"'):
        run_relay("tile", "cluster")


@wl.kernel
def two_kernels(x):
    for i in wl.grid(2):
        x[i] = 1
    for i in wl.grid(2):
        x[i] += 1


def test_a_rank_is_one_kernel():
    with pytest.raises(wl.ArgumentError, match="one kernel"), concurrent_ranks():
        two_kernels(np.zeros(2, np.int32))


@pytest.mark.gpu
def test_two_ranks_share_one_card():
    torch = pytest.importorskip("torch")
    rows, columns, kernel = 1024, 2048, EXAMPLE["matmul_reduce_scatter"]
    shapes, half = (
        EXAMPLE["buffer_shapes"](2, rows, columns),
        torch.cuda.get_device_properties(0).multi_processor_count // 2,
    )
    buffers = [
        [torch.zeros(shapes[0]).cuda(), torch.zeros(shapes[1], dtype=torch.int32).cuda()] for _ in range(2)
    ]
    a, b = (
        torch.randint(-2, 3, shape).cuda().bfloat16() for shape in [(2, 2 * rows, 512), (2, 512, columns)]
    )
    outs, streams = (
        [torch.zeros(rows, columns).cuda() for _ in range(2)],
        [torch.cuda.Stream() for _ in range(2)],
    )
    arguments = [
        (a[rank], b[rank], outs[rank], *buffers[rank], *buffers[1 - rank], rank) for rank in range(2)
    ]
    program = kernel.compile(*arguments[0], 0, blocks=half, watchdog=True)
    # Loading a kernel may wait for the GPU, so every call is prepared before any rank starts to wait.
    calls = [[program.bind(*own, call) for own in arguments] for call in range(4)]
    torch.cuda.synchronize()
    for both in calls:
        for stream, call in zip(streams, both):
            with torch.cuda.stream(stream):
                call()
        torch.cuda.synchronize()
    assert torch.equal(torch.cat(outs), (a.float() @ b.float()).sum(0))


@pytest.mark.gpu
def test_two_processes_take_their_ranks_and_buffers_from_torch_distributed():
    pytest.importorskip("torch")
    launcher = "from torch.distributed.run import main; main()"
    command, environment = python_running(launcher)
    command += ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", EXAMPLE["__file__"]]
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert done.stdout.count("agrees with torch.distributed") == 2, done.stderr[-3000:]
