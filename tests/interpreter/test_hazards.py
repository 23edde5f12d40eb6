"""Orders that only some kernels need: the compiler's are clean, and the checker reports their loss."""

import re

import numpy as np
import pytest

import warploom as wl


def without(pattern, text):
    """Less the first line that has the pattern."""
    return re.sub(rf".*{pattern}.*\n", "", text, count=1)


@pytest.mark.parametrize("level", ["async", "ptx"])
def test_tma_must_not_overtake_a_load_from_its_slot(level):
    @wl.kernel
    def doubled(a, b, c):
        acc = wl.zeros((64, 64), wl.f32)
        for k in range(0, a.shape[1], 64):
            acc += (2 * a.load((0, k), (64, 64))) @ b.load((k, 0), (64, 64))
        c.store((0, 0), acc)

    arrays = np.ones((64, 192), "f2"), np.ones((192, 64), "f2"), np.zeros((64, 64), "f4")
    program = doubled.compile(*arrays, arch="sm_90a", stages=2)
    program.interpret(*arrays, level=level)
    assert (arrays[2] == 384).all()
    unfenced = without("(async_copy.fence|fence.proxy.async)", program.ir(level))
    with pytest.raises(wl.RaceError, match=r"missing proxy fence on byte \d+ of a.*\n  read: "):
        wl.compile(unfenced).interpret(*arrays, level=level)


def test_warps_that_meet_in_global_memory_need_a_barrier():
    @wl.kernel
    def mirror(x, y):
        for _ in wl.grid(1):
            x.store(0, wl.arange(1024))
            y.store(0, x[1023 - wl.arange(1024)])

    x, y = np.zeros(1024, "i4"), np.zeros(1024, "i4")
    program = mirror.compile(x, y, arch="sm_90a", warps=4)
    program.interpret(x, y, level="ptx")
    assert np.array_equal(y, np.arange(1024)[::-1])
    with pytest.raises(wl.RaceError, match=r"race on byte \d+ of the global int32\[1024\] array"):
        wl.compile(without(r"bar\.sync", program.ir("ptx"))).interpret(x, y, level="ptx")
