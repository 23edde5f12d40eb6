"""The fusions that backward graphs need: their kernels at full size, and their values when small."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.levels import architecture_of, entry_of
from warploom.passes.graph.algebra.integers import estimate
from warploom.passes.graph.algebra.matmuls import matmuls_in
from warploom.passes.graph.plan import launches_in
from warploom.passes.graph.scheduling import schedule
from warploom.passes.graph.to_tile import deep_stack, fused_plan
from warploom.passes.options import Options

from ..support.graphs import PLACES, agree, kernels, normal, tiled
from .test_loops import check

HALF = np.float16


def kernels_of(function, *shapes):
    module = wl.trace(function, *(wl.TensorSpec(shape, HALF) for shape in shapes))
    plan = fused_plan(entry_of(module), False, architecture_of(module))
    with deep_stack():
        schedule(plan, architecture_of(module), Options())
    return [part.kernel for launch in launches_in(plan.block.steps) for part in launch.parts]


def largest(tensors):
    return max(estimate(x.size) for x in tensors)


def norm_with_statistics(x):
    mean = x.astype(np.float32).mean(-1, keepdims=True)
    scale = 1 / np.sqrt(((x - mean) ** 2).mean(-1, keepdims=True))
    return ((x - mean) * scale).astype(HALF), mean, scale


def rows_and_columns(x, gradient):
    terms = gradient.astype(np.float32) * x
    return (gradient - x * terms.mean(-1, keepdims=True)).astype(HALF), terms.sum((0, 1))


def result_and_its_column_sums(x, gradient):
    result = x * gradient
    return result, result.astype(np.float32).sum((0, 1))


def rows_and_their_sums(x, gradient):
    result, _ = rows_and_columns(x, gradient)
    return result, result.astype(np.float32).sum((0, 1))


def heads_into_two_matmuls(x, a, b):
    rows = (x * x).transpose(0, 2, 1, 3).reshape(-1, x.shape[1] * x.shape[3])
    return rows @ a, rows.T @ b


def two_readers_of_scores(q, k, a, b):
    weights = np.tanh(np.matmul(q, k.mT, dtype=np.float32)).astype(HALF)
    return weights @ a, weights.mT @ b


def test_row_statistics_are_stored_beside_the_rows():
    (kernel,) = kernels_of(norm_with_statistics, (8192, 1024))
    assert len(kernel.outputs) == 3


@pytest.mark.parametrize("function", [rows_and_columns, result_and_its_column_sums])
def test_column_sums_share_a_pass_over_rows(function):
    _, *others = kernels_of(function, *[(8, 4096, 1024)] * 2)
    assert others and all(largest(kernel.inputs) <= 4096 * 1024 for kernel in others)


def test_transposed_heads_are_stored_as_the_matrix_that_matmuls_read():
    first, *_ = kernels_of(heads_into_two_matmuls, (4, 32, 2048, 64), (2048, 2048), (8192, 2048))
    assert [len(x.shape) for x in first.outputs] == [2] and not matmuls_in(first.values)


def test_stacked_heads_are_stored_once_for_two_matmuls_and_a_sum():
    def function(q, k, v, a, b):
        rows = np.stack([q, k, v]).transpose(1, 3, 0, 2, 4).reshape(128 * 197, -1)
        return rows @ a, rows.T @ b, rows.sum(0)

    kernels = kernels_of(function, *[(128, 12, 197, 64)] * 3, (2304, 768), (128 * 197, 768))
    assert [largest(kernel.outputs) for kernel in kernels].count(128 * 197 * 2304) == 1


def test_scores_are_not_stored_for_a_sum_over_the_heads_that_share_keys():
    def function(*arrays):
        first, second = two_readers_of_scores(*arrays)
        return first, second.reshape(4, 2, 4096, 64).sum(1)

    kernels = kernels_of(function, *[(8, 4096, 64)] * 4)
    assert max(largest(kernel.outputs) for kernel in kernels) == 8 * 4096 * 64


@pytest.mark.parametrize(("columns", "is_stored"), [(64, False), (1024, True)])
def test_scores_are_computed_again_only_for_narrow_matmuls(columns, is_stored):
    kernels = kernels_of(two_readers_of_scores, *[(8, 4096, 64)] * 2, *[(8, 4096, columns)] * 2)
    assert any(largest(kernel.outputs) == 8 * 4096**2 for kernel in kernels) == is_stored


def gradient_of_a_bias(q, k, gradient, v, bias):
    scores = np.tanh(np.matmul(q, k.mT, dtype=np.float32) / 8 + bias)
    scores = scores * np.matmul(gradient, v.mT, dtype=np.float32)
    return scores.astype(HALF) @ k, scores.sum(0) if bias.ndim < q.ndim else scores.astype(HALF)


def test_a_residual_network_computes_each_layer_once():
    def blocks(x, down, up):
        for number in range(3):
            x = np.maximum(x + np.maximum(x @ down[number], 0) @ up[number], 0)
        return x

    kernels = kernels_of(blocks, (50176, 512), (3, 512, 128), (3, 128, 512))
    assert sum(len(matmuls_in(kernel.values)) for kernel in kernels) == 6


def test_scores_are_added_up_over_the_batch_without_being_stored():
    kernels = kernels_of(gradient_of_a_bias, *[(32, 8, 512, 64)] * 4, (8, 512, 512))
    assert [largest(kernel.outputs) for kernel in kernels] == [32 * 8 * 512 * 64, 8 * 512 * 512]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_values_of_a_gradient_by_a_bias(batch, place):
    arrays = normal(*[(3, 2, 70, 16)] * 4, (*batch, 2, 70, 70), dtype=HALF)
    source = wl.trace(gradient_of_a_bias, *arrays)
    assert len(kernels(tiled(source))) == 2
    agree(source, *arrays, place=place)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (norm_with_statistics, 1),
        (rows_and_columns, 2),
        (rows_and_their_sums, 2),
        (result_and_its_column_sums, 2),
    ],
)
def test_values(function, count, monkeypatch):
    """The rows do not fill the last piece, and the two kernels are joined although that is no quicker."""
    monkeypatch.setattr("warploom.passes.graph.scheduling.columns.DOUBT", 0)
    arrays = np.random.default_rng(0).standard_normal((count, 3, 25, 40)).astype(HALF)
    program = wl.compile(wl.trace(function, *arrays))
    for found, wanted in zip(program.interpret(*arrays, level="ptx"), function(*arrays), strict=True):
        np.testing.assert_allclose(found, wanted, atol=4e-3, rtol=2e-3)
    assert len(program.launches(*arrays)) == count
    check(wl.trace(function, *arrays), *arrays)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("function", [rows_and_columns, rows_and_their_sums])
def test_one_loop_takes_the_rows_and_their_column_sums(function, place, monkeypatch):
    monkeypatch.setattr("warploom.passes.graph.scheduling.columns.DOUBT", 0)
    monkeypatch.setattr("warploom.passes.graph.scheduling.columns.PIECE_ROWS", [32])
    arrays = np.random.default_rng(0).standard_normal((2, 3, 45, 1000)).astype(HALF)
    first, *_ = kernels(tiled(source := wl.trace(function, *arrays)))
    assert [op.name for op in first.walk()].count("scf.for") == 1
    agree(source, *arrays, place=place)


def gated_gradients(gradient, weight, a, b):
    both = gradient @ weight
    return both * np.tanh(a), both * b


def test_a_matmul_gives_two_gradients_and_is_not_stored():
    (kernel,) = kernels_of(gated_gradients, (4096, 1024), (1024, 4096), *[(4096, 4096)] * 2)
    assert len(kernel.outputs) == 2


@pytest.mark.parametrize("returned", [False, True])
def test_the_values_of_a_joined_epilogue(returned, monkeypatch):
    def function(gradient, weight, a, b):
        both = gradient @ weight
        return both * np.tanh(a), both * b, *([both.astype(np.float32).sum(0)] if returned else [])

    monkeypatch.setattr("warploom.passes.graph.scheduling.joining.DOUBT", 0)
    arrays = normal((70, 300), (300, 90), (70, 90), (70, 90), dtype=HALF)
    agree(wl.trace(function, *arrays), *arrays)


def test_two_long_matmuls_that_are_added_run_apart_and_keep_their_rows():
    kernels = kernels_of(lambda a, b, c, d: a @ b + c @ d, *[(8192, 8192), (8192, 2048)] * 2)
    assert [[estimate(axis.extent) for axis in x.axes] for x in kernels] == [[8192, 2048]] * 2
