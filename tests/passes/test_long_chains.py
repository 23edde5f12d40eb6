"""Long chains of ops, as unrolling makes them, neither exhaust the stack nor take exponential time."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl

ONES = np.ones((64, 128), np.float16)


@wl.kernel
def long_epilogue(a, c):
    for i in wl.grid(c.shape[0], step=64):
        acc = wl.zeros((64, 64), wl.f32)
        for k in range(0, a.shape[1], 64):
            acc += a.load((i, k), (64, 64)) @ a.load((0, k), (64, 64)).T
        for _ in wl.static_range(600):
            acc = acc + 1.0
        c.store((i, 0), acc)


@pytest.mark.parametrize("split", [1, 2])
def test_a_long_epilogue(split):
    c = np.zeros((64, 64), np.float32)
    long_epilogue.compile(ONES, c, split=split).interpret(ONES, c, level="async")
    assert (c == 128 + 600).all()


@wl.kernel
def long_coordinate(a, c):
    for i in wl.grid(c.shape[0], step=64):
        row = i
        for _ in wl.static_range(1100):
            row = row + i
        c.store((row, 0), a.load((i, 0), (64, 64)) @ a.load((0, 0), (64, 64)))


def test_a_long_coordinate():
    c = np.zeros((64, 64), np.float32)
    long_coordinate.compile(ONES, c).interpret(ONES, c, level="async")
    assert (c == 64).all()


@wl.kernel
def doubled_index(c):
    for i in wl.grid(c.shape[0], step=64):
        total = wl.zeros((64,), wl.f32)
        for k in range(4):
            y = wl.arange(64).astype(wl.i64) + k
            for _ in wl.static_range(40):
                y = y + y
            total += wl.where(y < 2**43, total * 0 + 1, 0.0)
        c.store((i,), total)


def test_a_mask_whose_terms_are_shared():
    c = np.zeros(64, np.float32)
    doubled_index.compile(c).interpret(c, level="async")
    assert (c == np.clip(8 - np.arange(64), 0, 4)).all()


@wl.kernel
def long_operand(a, c):
    for i in wl.grid(c.shape[0], step=64):
        left = a.load((i, 0), (64, 256)).astype(wl.f32)
        for _ in wl.static_range(600):
            left = wl.abs(left - 2.0)
        c.store((i, 0), left.astype(a.dtype) @ a.load((0, 0), (64, 256)).T)


@wl.kernel
def doubled_rows(a, c):
    for i in wl.grid(c.shape[0], step=64):
        columns = wl.arange(256)
        for _ in wl.static_range(40):
            columns = wl.maximum(columns, columns % 256)
        c.store((i, 0), a[wl.arange(64)[:, None], columns[None, :]] @ a.load((0, 0), (64, 256)).T)


@pytest.mark.parametrize("kernel", [long_operand, doubled_rows])
def test_a_long_operand_of_an_fp8_matmul(kernel):
    a, c = np.ones((64, 256), ml_dtypes.float8_e4m3fn), np.zeros((64, 64), np.float32)
    kernel.compile(a, c, arch="sm_90a").interpret(a, c, level="async")
    assert (c == 256).all()
