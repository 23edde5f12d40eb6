"""The temporaries of matmuls belong to one call: neither a replay nor another stream sees stale ones."""

from itertools import pairwise

import numpy as np
from numpy.testing import assert_array_equal

from warploom import kernels


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


def test_a_captured_grouped_matmul_follows_new_sizes(gpu_library):
    a, b, put = integers(0, 150, 16), integers(1, 2, 16, 64), gpu_library.put
    arguments = put(a), put(b), put(np.array([0, 75, 150], np.int32))
    kernels.grouped_matmul(*arguments, tile=(64, 64, 16), blocks=2)
    with gpu_library.capture() as replay:
        c = kernels.grouped_matmul(*arguments, tile=(64, 64, 16), blocks=2)
    for middle in (140, 0):
        arguments[2][1:2] = middle
        replay()
        expected = [a[start:end] @ x for x, (start, end) in zip(b, pairwise([0, middle, 150]))]
        assert_array_equal(gpu_library.get(c), np.concatenate(expected))


def test_split_k_on_two_streams_and_in_a_replay_keep_their_parts_apart(gpu_library):
    b, lefts = integers(0, 128, 64), [integers(seed, 16, 128) for seed in (1, 2)]
    right, (first, second) = gpu_library.put(b), map(gpu_library.put, lefts)

    def multiply(left):
        return kernels.matmul(left, right, tile=(16, 64, 64), split=2)

    assert_array_equal(gpu_library.get(multiply(first)), lefts[0] @ b)
    with gpu_library.capture() as replay:
        captured = multiply(first)
    with gpu_library.stream():
        gpu_library.keep_busy()  # The other stream's call starts meanwhile.
        replay()
        direct = multiply(first)
        with gpu_library.stream():
            assert_array_equal(gpu_library.get(multiply(second)), lefts[1] @ b)
        assert_array_equal([gpu_library.get(captured), gpu_library.get(direct)], [lefts[0] @ b] * 2)
