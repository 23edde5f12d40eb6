"""Small hand-written PTX kernels for the simulator's tests."""

import random

import numpy as np

from warploom.interpreter.checker import Wait
from warploom.interpreter.ptx import launch, launching
from warploom.interpreter.ptx.execution import run_warp
from warploom.interpreter.tensor_map import TensorMap

SHARED_BYTES = 65536

_FRAME = """\
.version 8.1
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry test({parameters})
.reqntid {threads}
{cluster}
{{
.reg .pred %p<64>, %first, %leader, %ready;
.reg .b16 %h<64>;
.reg .b32 %r<256>, %thread, %lane, %warp, %rank, %block, %smem;
.reg .b64 %rd<64>, %arg<8>;
mov.u32 %thread, %tid.x; and.b32 %lane, %thread, 31; shr.u32 %warp, %thread, 5;
mov.u32 %rank, %cluster_ctarank; mov.u32 %block, %ctaid.x; mov.u32 %smem, smem;
setp.eq.u32 %first, %thread, 0; setp.eq.u32 %leader, %lane, 0;
{arguments}
{body}
ret;
}}
"""


def kernel_text(body, arguments=(), threads=32, cluster=1):
    """Wrap `body`, which finds argument i's address in `%arg{i}`, and `%thread`, `%smem` and the like set."""
    is_map = [isinstance(argument, TensorMap) for argument in arguments]
    declared = [f".param .align 64 .b8 a{i}[128]" if x else f".param .b64 a{i}" for i, x in enumerate(is_map)]
    loaded = [
        f"cvta.param.u64 %arg{i}, a{i};" if x else f"ld.param.b64 %arg{i}, [a{i}];"
        for i, x in enumerate(is_map)
    ]
    return _FRAME.format(
        parameters=", ".join(declared),
        threads=threads,
        cluster=f".reqnctapercluster {cluster}" if cluster > 1 else "",
        arguments=" ".join(loaded),
        body=body,
    )


def simulate(body, *arguments, threads=32, cluster=1, blocks=None, **options):
    text = kernel_text(body, arguments, threads, cluster)
    launch(text, blocks or cluster, SHARED_BYTES, arguments, **options)


def shuffle_warps(monkeypatch, seed):
    """Interleave warps at random: each may lose its turn, for a while, before any instruction."""
    dice = random.Random(seed)

    def hesitating(action):
        def run(state, lanes):
            while dice.random() < 0.3:
                yield Wait([], None, lambda: True, None, None)
            yield from action(state, lanes) or ()

        return action and run

    def run_shuffled(steps, state):
        return run_warp([step._replace(action=hesitating(step.action)) for step in steps], state)

    monkeypatch.setattr(launching, "run_warp", run_shuffled)


def registers(first, count):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def load_registers(argument, first, count):
    """Fill registers from row `%thread` of a `uint32[threads, count]` argument."""
    loads = [f"ld.global.b32 %r{first + i}, [%rd15+{4 * i}];" for i in range(count)]
    return "\n".join([f"mad.wide.u32 %rd15, %thread, {4 * count}, %arg{argument};", *loads, ""])


def store_registers(argument, first, count):
    stores = [f"st.global.b32 [%rd15+{4 * i}], %r{first + i};" for i in range(count)]
    return "\n".join([f"mad.wide.u32 %rd15, %thread, {4 * count}, %arg{argument};", *stores, ""])


def lane_results(body, count=1, threads=32):
    """Each thread's `%r0` and on after `body`."""
    out = np.zeros((threads, count), np.uint32)
    simulate(body + "\n" + store_registers(0, 0, count), out, threads=threads)
    return out.T.tolist() if count > 1 else out[:, 0].tolist()


def wait(offset, parity):
    """The simulator's `try_wait` returns only once it has succeeded, so tests need no loop."""
    return f"mbarrier.try_wait.parity.shared::cta.b64 %ready, [%smem+{offset}], {parity};"
