"""Positions that `compress` did not make are checked on the GPU, once for each array."""

import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.kernel_library.sparse import position_check


def operands(put, word):
    values, positions, b = np.ones((16, 16), "f2"), np.full((16, 2), 0x4444, "u2"), np.ones((32, 8), "f2")
    positions[9, 1] = word
    return put(values), put(positions), put(b)


def test_only_unknown_positions_cost_a_launch(fake_gpu):
    import cupy

    values, positions, b = operands(cupy.asarray, 0x4444)
    for launches in 2, 3, 4:
        assert (kernels.sparse_matmul(values, positions=positions, b=b).get() == 16).all()
        assert len(fake_gpu.launched) == launches


def test_positions_that_do_not_increase_fail_the_check(gpu_library):
    assert (gpu_library.get(kernels.sparse_matmul(*operands(gpu_library.put, 0x4444))) == 16).all()
    for word in 0x4441, 0x44A4, 0x4044, 0xB444:
        values, positions, _ = operands(gpu_library.put, word)
        position_check(gpu_library.put(np.zeros((16, 16), "f2")), positions, trap=False)
        wl.synchronize()
        position_check(values, positions, trap=False)
        with pytest.raises(wl.CheckError, match="must increase"):
            wl.synchronize()
