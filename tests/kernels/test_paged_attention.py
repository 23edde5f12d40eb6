"""`kernels.paged_attention` against dense attention in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl
from warploom import interpreter, kernels

from ..support.strided import from_gpu, to_gpu
from .test_attention import assert_close, at, exact, soft_cap


def paged(lengths, page=16, heads=(4, 2), queries=1, dim=64, index=np.int32):
    """Shuffled pages. Past a sequence's end the caches hold NaN, and the table names no page."""
    rng, width = np.random.default_rng(0), -(-max(lengths) // page) + 1
    table = rng.permutation(len(lengths) * width).reshape(-1, width).astype(index)
    q = rng.standard_normal((len(lengths), heads[0], queries, dim)).astype(bfloat16)
    caches, dense = np.full((2, table.size, page, heads[1], dim), np.nan, bfloat16), []
    for row, length in zip(table, lengths):
        tokens = np.arange(length)
        own = rng.standard_normal((2, length, heads[1], dim)).astype(bfloat16)
        caches[:, row[tokens // page], tokens % page] = own
        row[-(-length // page) :] = 2**30
        dense.append(own.swapaxes(1, 2)[:, None])
    return [q, caches[0], caches[1], table, np.array(lengths, index)], dense


def run(level, arrays, **keywords):
    if level == "gpu":
        return [from_gpu(x) for x in kernels.paged_attention(*map(to_gpu, arrays), lse=True, **keywords)]
    if level == "tile":
        module, _, arguments = kernels.paged_attention.trace(*arrays, lse=True, **keywords)
        return interpreter.run(module, arguments)
    return kernels.paged_attention.compile(*arrays, lse=True, **keywords).interpret(*arrays, level=level)


def check(level, arrays, dense, window=None, blocks=None, **keywords):
    result, lse = run(level, arrays, window=window, blocks=blocks, **keywords)
    for b, (k, v) in enumerate(dense):
        p, _, expected = exact(arrays[0][b : b + 1], k, v, True, window=(window, None), **keywords)
        assert_close(result[b : b + 1], p, v)
        np.testing.assert_allclose(lse[b : b + 1], expected, atol=1e-4)


@at("ptx")
def test_sequences_of_several_lengths(level):
    check(level, *paged([100, 17], heads=(4, 1)), blocks=3)


@at("tile")
@pytest.mark.parametrize(
    "shape, keywords",
    [
        ({"page": 1, "dim": 40, "index": np.int64}, {"scale": 0.3}),
        ({"page": 200, "queries": 3}, {"window": 70}),
        ({"page": 24, "heads": (32, 1), "queries": 3}, {"score": soft_cap}),
    ],
)
def test_page_sizes_and_options(level, shape, keywords):
    check(level, *paged([300, 0, 2], **shape), **keywords)


@at("tile")
def test_heads_before_tokens(level):
    arrays, dense = paged([50, 33])
    arrays[1:3] = (np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in arrays[1:3])
    check(level, arrays, dense)


@pytest.mark.parametrize(
    "position, place, value, complaint",
    [
        (3, (1, 2), 10, "names a page outside the cache"),
        (3, (0, 0), -1, "names a page outside the cache"),
        (4, 0, 81, "more than its row of the page table holds"),
        (4, 1, -1, "length is negative"),
    ],
)
def test_a_wrong_page_or_length_fails_a_check(position, place, value, complaint):
    arrays, _ = paged([50, 33])
    arrays[position][place] = value
    with pytest.raises(wl.CheckError, match=complaint):
        run("tile", arrays)


@pytest.mark.parametrize(
    "position, change, complaint",
    [
        (0, lambda q: q[:, :, 0], r"give q as \[batch"),
        (0, lambda q: q[..., :32], r"give q as \[batch"),
        (1, lambda k: k.astype(np.float16), "convert them all"),
        (3, lambda table: table[:1], "a row for each of the 2 sequences"),
        (4, lambda lengths: lengths * 1.0, "give i32 or i64"),
    ],
)
def test_refusals(position, change, complaint):
    arrays, _ = paged([5, 3])
    arrays[position] = change(arrays[position])
    with pytest.raises(wl.ArgumentError, match=complaint):
        kernels.paged_attention(*arrays)
