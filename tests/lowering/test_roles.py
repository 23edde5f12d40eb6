"""The two consumers of a ping-pong kernel share their code."""

import numpy as np
import pytest

import warploom as wl
from warploom import expert

from ..support.matmuls import run
from ..support.ptxas import assemble


@wl.kernel
def squashed(a, b, WIDTH: wl.Const):
    c = wl.empty((a.shape[0], WIDTH), a.dtype)
    for i in wl.grid(c.shape[0], step=64, blocks=2):
        total = wl.zeros((64, 64), wl.f32)
        for k in range(0, a.shape[1], 64):
            total += a.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
        c.store((i, 0), wl.tanh(total).astype(c.dtype))
    return c


@pytest.mark.parametrize("level", ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [64, 63], ids=["stored by TMA", "stored by threads"])
def test_each_copy_keeps_its_own_tiles_buffers_and_barrier(level, width):
    random = np.random.default_rng(0)
    a, b = (random.integers(-1, 2, shape).astype(np.float16) / 4 for shape in [(7 * 64, 128), (128, 64)])
    program = squashed.compile(a, b, width, arch="sm_90a", watchdog=level == "gpu")
    c = run(program, (a, b), level)
    assert np.allclose(c, np.tanh(a.astype(np.float32) @ b)[:, :width], atol=1e-3)
    assert program.ir("async").count('warp.role "compute1"') == len(assemble(program.ptx))
    assert program.ptx.count("setmaxnreg.inc") == program.ptx.count("setmaxnreg.dec")


@wl.kernel
def exchanged(x, out):
    with expert.launch(1, warps=12):
        boxes = [expert.shared("box", (24, 16), x.dtype) for _ in range(2)]
        steps = expert.barriers("steps", 2, arrivals=256)
        for n in wl.static_range(2):
            boxes[n].store((0, 0), x.load((24 * n, 0), (24, 16)))
        expert.sync()
        for n in wl.static_range(2):
            with expert.role(f"side{n}", warps=4):
                theirs = boxes[1 - n].load((0, 0), (24, 16))
                steps[0].arrive("thread")
                steps[0].wait(0)
                boxes[n].store((0, 0), theirs)
                steps[1].arrive("thread")
        with expert.role("store", warps=4):
            steps[1].wait(0)
            for n in wl.static_range(2):
                out.store((24 * n, 0), boxes[n].load((0, 0), (24, 16)))


def test_each_copy_may_use_the_other_ones_buffer():
    x, out = np.arange(768, dtype=np.float32).reshape(48, 16), np.zeros((48, 16), np.float32)
    program = exchanged.compile(x, out, arch="sm_90a")
    program.interpret(x, out, level="ptx")
    assert (out == np.roll(x, 24, 0)).all()
    assert program.ptx.count("mbarrier.try_wait") == 2 * program.ptx.count(".entry")
