"""The kernel that makes a matmul's operand pads its rows itself."""

import numpy as np
import pytest

import warploom as wl

from ..support.graphs import PLACES, agree, kernels, normal, tiled
from .test_fusion import BF16, F32


def head_gradients(logits, x, weight, columns=None):
    weights = np.exp(logits.astype(F32))
    gradient = (weights / weights.sum(1, keepdims=True)).astype(BF16)
    return gradient.T @ x, gradient[:, :columns] @ weight[:columns], gradient.astype(F32).sum(0)


def traced(function, rows, width):
    shapes = (rows, 1001), (rows, width), (1001, width)
    return wl.trace(function, *(wl.TensorSpec(shape, BF16) for shape in shapes)), shapes


def test_no_kernel_only_copies_the_operand():
    source, _ = traced(lambda *xs: head_gradients(*xs)[:2], 4096, 768)
    module = tiled(source)
    assert (
        "4096x1024xbf16" in str(module) and len([x for x in kernels(module) if "matmul" not in str(x)]) == 1
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("columns", [None, 500])
def test_the_results_are_right_even_if_a_reader_takes_part_of_each_row(place, columns):
    source, shapes = traced(lambda *xs: head_gradients(*xs, columns), 40, 264)
    assert ("40x1024xbf16" in str(tiled(source))) or columns
    agree(source, *normal(*shapes, dtype=BF16), place=place)


def test_a_padded_copy_of_a_batch_keeps_its_zeros_when_it_is_read_as_one_matrix():
    shapes = (8, 512, 1001), (4096, 768)
    source = wl.trace(lambda g, x: g.reshape(4096, 1001).T @ x, *(wl.TensorSpec(x, BF16) for x in shapes))
    assert "view<4096x1024xbf16>" in str(tiled(source))
