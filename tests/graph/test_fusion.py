"""What is fused with what, and that it is still right."""

import ml_dtypes
import numpy as np
import pytest
from xdsl.dialects import scf

import warploom as wl
from warploom.dialects import host, tile
from warploom.dialects.builder import integer_of
from warploom.dialects.registry import context
from warploom.passes.tile.block_shape import BLOCK_ELEMENTS
from warploom.passes.tile.narrow_loops import NarrowLoops

from ..support.graphs import PLACES, THOROUGH, agree, kernels, normal, run, tiled

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16
everywhere = pytest.mark.parametrize("place", PLACES)


def specs(*shapes, dtype=F16):
    return [wl.TensorSpec(shape, dtype) for shape in shapes]


def ops(kind, module):
    return [op for grid in kernels(module) for op in grid.walk() if isinstance(op, kind)]


def buffers(module):
    return [op.result.type.shape for op in module.walk() if isinstance(op, host.AllocOp)]


def on_tensor_cores(module):
    return [tile.dtype_of(op.left.type).bytes == 2 for op in ops(tile.MatmulOp, module)]


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def rms_norm(x, weight):
    wide = x.astype(F32)
    return (wide / np.sqrt((wide * wide).mean(axis=-1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


def layer_norm(x):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def attend(score):
    def attention(q, k, v, *rest):
        return softmax(score(q @ k.mT, *rest).astype(F32)).astype(v.dtype) @ v

    return attention


def visible(s, offset=0):
    return np.tril(np.ones_like(s, dtype=bool), offset)


SCORES = {
    "scaled": (lambda s: s * 0.2, []),
    "causal": (lambda s: np.where(visible(s), s / 5, -np.inf), []),
    "window": (lambda s: np.where(visible(s, 140) & ~visible(s, -3), s / 5, -np.inf), []),
    "capped": (lambda s: np.tanh(s / 20) * 4, []),
    "biased": (lambda s, bias: s / 5 + bias, [(70, 270)]),
    "padded": (lambda s, keep: np.where(keep > 0, s / 5, -np.inf), [(2, 1, 270)]),
}


@everywhere
@pytest.mark.parametrize("name", SCORES)
def test_attention_is_one_kernel_under_any_score(name, place):
    score, extra = SCORES[name]
    arrays = normal((2, 70, 32), (2, 270, 32), (2, 270, 48), *extra, dtype=F16)
    source = wl.trace(attend(score), *arrays)
    module = tiled(source)
    assert (len(kernels(module)), buffers(module), on_tensor_cores(module)) == (1, [(2, 70, 48)], [True] * 2)
    agree(source, *arrays, place=place)


SPELLINGS = {
    "a comparison": visible,
    "constants chosen by it": lambda s: np.where(visible(s), True, False),
    "numbers compared": lambda s: np.where(visible(s), 1.0, 0.0).astype(F16) != 0,
    "numbers, the other way": lambda s: ~(np.where(visible(s), 1, 0) == 0),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_hidden_blocks_are_skipped_however_the_mask_is_spelled(name):
    def compiled(mask):
        attention = attend(lambda s: np.where(mask(s), s, -np.inf))
        module = tiled(wl.trace(attention, *specs(*[(1024, 64)] * 3)))
        NarrowLoops().apply(context(), module)
        return module

    def runs_to_the_end(module):
        (loop,) = ops(scf.ForOp, module)
        return integer_of(loop.ub) == 1024

    assert not runs_to_the_end(compiled(SPELLINGS[name]))
    assert runs_to_the_end(compiled(lambda s: s > 0))


@everywhere
@pytest.mark.parametrize("keys", [0, 1, 131])
def test_attention_with_every_extent_unknown(keys, place):
    source = wl.trace(attend(lambda s: s * 0.25), *specs(*[(None, None, None)] * 3))
    assert len(kernels(tiled(source))) == 1
    agree(source, *normal((2, 9, 24), (2, keys, 24), (2, keys, 136), dtype=F16), place=place)


@everywhere
@pytest.mark.parametrize("dtype", [F16, F32])
def test_masked_rows_of_attention(dtype, place):
    """A row that is all -inf keeps its NaN; one that is all the lowest float is uniform."""
    q, k, v = normal((40, 16), (300, 16), (300, 16), dtype=dtype)
    bias = np.zeros((40, 300), F32)
    bias[0], bias[1], bias[2, :290] = -np.inf, np.finfo(F32).min, -np.inf
    source = wl.trace(attend(lambda s, bias: s.astype(F32) + bias), q, k, v, bias)
    (out,) = agree(source, q, k, v, bias, place=place)
    assert np.isnan(out[0]).all() and np.isfinite(out[1:]).all()


@everywhere
def test_leading_tiles_of_minus_infinity(place):
    logits = np.full((1, 100000), -np.inf, F32)
    logits[0, 50000] = 10

    def loss(x):
        top = x.max(axis=1, keepdims=True)
        return np.log(np.exp(x - top).sum(axis=1)) + top[:, 0] - x[:, 50000]

    assert run(wl.trace(loss, *specs((None, 100000), dtype=F32)), [logits], place)[0] == 0
    assert run(wl.trace(loss, *specs((None, None), dtype=F32)), [logits], place)[0] == 0


@everywhere
def test_a_log_sum_exp_reads_long_rows_once_and_keeps_infinities(place):
    def log_sum_exp(x):
        top = x.max(axis=1, keepdims=True)
        shift = np.where(np.abs(top) == np.inf, 0, top)
        return np.log(np.exp(x - shift).sum(axis=1)) + shift[:, 0]

    assert len(ops(tile.LoadOp, tiled(wl.trace(log_sum_exp, *specs((4096, 200000), dtype=F32))))) == 1
    (x,) = normal((4, 200000))
    x[0], x[1, 5], x[2, 7] = -np.inf, np.inf, np.nan
    agree(wl.trace(log_sum_exp, x), x, place=place)


@everywhere
@pytest.mark.parametrize("shape", [(3, 1000), (None, None)])
def test_padding_stays_out_of_reductions(shape, place):
    source = wl.trace(lambda x: (x.max(axis=1), softmax(x), (x + 6).sum(axis=1)), *specs(shape, dtype=F32))
    top, weights, total = run(source, [np.full((3, 1000), -5, F32)], place)
    assert (top == -5).all() and (total == 1000).all() and np.allclose(weights, 0.001)


@everywhere
@pytest.mark.parametrize("length", [0, 1, 256, 257, 2049, 16385])
def test_each_variant_of_an_unknown_row(length, place):
    agree(wl.trace(layer_norm, *specs((None, None), dtype=F32)), *normal((3, length)), place=place)


@pytest.mark.parametrize("shape", [(4096, 4096), (64, 100000), (8, 12, 33)])
@pytest.mark.parametrize("function", [softmax, layer_norm])
def test_rows_are_read_once(function, shape):
    module = tiled(wl.trace(function, *specs(shape, dtype=BF16)))
    assert len(kernels(module)) == len(ops(tile.LoadOp, module)) == 1


def gated(x, gate, up):
    return np.tanh(x @ gate) * (x @ up)


def halves(x, weight):
    both = x @ weight
    return np.tanh(both[:, :40]) * both[:, 40:]


CASES = {
    "prologue": (lambda a, b, c: np.maximum(a + c, 0) @ b, [(70, 50), (50, 40), (50,)], 1),
    "epilogue": (lambda a, b, c: np.tanh(a @ b + c).T, [(70, 50), (50, 40), (40,)], 1),
    "normalised product": (lambda a, b: layer_norm(a @ b), [(70, 50), (50, 40)], 1),
    "gated": (gated, [(70, 50), (50, 40), (50, 40)], 1),
    "gated halves": (halves, [(70, 50), (50, 80)], 1),
    "shared operand": (lambda x, *w: tuple(x @ y for y in w), [(70, 50), (50, 72), (50, 24), (50, 24)], 1),
    "sum of products": (lambda a, b, c, d: a @ b + c @ d, [(70, 50), (50, 40), (70, 90), (90, 40)], 1),
    "product and its use": (lambda a, b: (a @ b, np.exp(a @ b / 20)), [(70, 50), (50, 40)], 1),
    "product and its transpose": (lambda a, b: (c := a @ b) + c.T, [(40, 50), (50, 40)], 2),
    "heads": (lambda a, b: (a @ b).reshape(2, 35, 5, 8).transpose(0, 2, 1, 3), [(70, 50), (50, 40)], 1),
    "normalised operand": (lambda x, g, w: rms_norm(x, g) @ w, [(70, 50), (50,), (50, 40)], 2),
    "moments": (lambda x: (x.mean(axis=0), (x * x).mean(axis=0)), [(300, 70)], 1),
    "columns": (lambda x: softmax(x, 0), [(700, 70)], 1),
    "groups": (
        lambda x, g: layer_norm(x.reshape(4, 2, -1)).reshape(x.shape) * g,
        [(4, 6, 5, 7), (6, 1, 1)],
        1,
    ),
    "long sum": (lambda x: (x * x).astype(F32).sum(), [(300001,)], 2),
    "long softmax": (lambda x: softmax(x.astype(F32)), [(2, 270001)], 4),
    "positions": (lambda x: (x.argmax(axis=0), x.argmin(axis=1)), [(70, 50)], 2),
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_kernels_and_results(name, place):
    function, shapes, count = CASES[name]
    arrays = normal(*shapes, dtype=F16)
    source = wl.trace(function, *arrays)
    module = tiled(source)
    assert len(kernels(module)) <= count and all(on_tensor_cores(module))
    agree(source, *arrays, place=place)


@pytest.mark.parametrize("place", PLACES if THOROUGH else [*PLACES, "ptx"])
@pytest.mark.parametrize(("rows", "widths"), [(12, (328, 72, 72)), (70, (40, 200, 136))])
def test_matmuls_of_uneven_widths_lie_side_by_side(rows, widths, place):
    def three(x, first, second, third, bias):
        return x @ first.T + bias, x @ second.T, np.tanh(x @ third.T / 8)

    arrays = normal((rows, 136), *((width, 136) for width in widths), widths[:1], dtype=F16)
    source = wl.trace(three, *arrays)
    assert len(kernels(module := tiled(source))) == 1
    assert len({op.parent for op in ops(tile.MatmulOp, module)}) == 3
    agree(source, *arrays, place=place)


def test_matmuls_side_by_side_share_the_buffer_that_they_store_through():
    """One each would halve the stages of their loads. Each of the two blocks runs all three in turn."""
    arrays = normal((2048, 128), (1024, 128), (512, 128), (512, 128), dtype=F16)
    source = wl.trace(lambda x, *weights: tuple(x @ w.T for w in weights), *arrays)
    fast = wl.compile(source, arch="sm_90a", blocks=2).ir("async").partition("_strided")[0]
    assert fast.count("async_copy.store") >= 3 and fast.count('tile.alloc "staging"') == 1
    agree(source, *arrays, place="async", arch="sm_90a", blocks=2)


def test_an_operand_that_many_blocks_want_is_stored_narrow():
    module = tiled(wl.trace(lambda a, b: np.tanh(a) @ b, *specs((4096, 1024), (1024, 2048))))
    assert sorted(buffers(module)) == [(4096, 1024), (4096, 2048)]
    assert all(isinstance(x.owner, tile.LoadOp) for x in ops(tile.MatmulOp, module)[0].operands[:2])


@everywhere
def test_a_stored_operand_is_right(place):
    arrays = normal((20, 24), (24, 520), dtype=F16)
    agree(wl.trace(lambda a, b: np.tanh(a) @ b, *arrays), *arrays, place=place)


@everywhere
def test_f32_stays_f32(place):
    ones = np.full((64, 64), 1 + 2**-12, F32)
    (out,) = run(wl.trace(np.matmul, ones, ones), [ones, np.eye(64, dtype=F32)], place)
    np.testing.assert_array_equal(out, ones)
    mixed = wl.trace(lambda a, b: a @ b.astype(F32), ones, ones.astype(F16))
    np.testing.assert_array_equal(run(mixed, [ones, np.eye(64, dtype=F16)], place)[0], ones)


@everywhere
def test_a_factor_that_keeps_f16_in_range_stays_inside(place):
    def scaled(x, scale, w):
        return (x * scale).astype(F16) @ w

    x, w = np.full((16, 16), 1e6, F32), np.eye(16, dtype=F16)
    scale = np.full((16, 1), 1e-6, F32)
    assert (run(wl.trace(scaled, x, scale, w), [x, scale, w], place)[0] == 1).all()


@everywhere
def test_roundings_that_a_comparison_needs_are_kept(place):
    def marks(x, y):
        return ((x * y) == (x * y).max()).astype(F16)

    arrays = normal((300, 1000), (1000,), dtype=F16)
    assert run(wl.trace(marks, *arrays), arrays, place)[0].sum() >= 1


@everywhere
def test_merged_axes_of_a_strided_argument(place):
    x, w = normal((5, 30, 24), (24, 16), dtype=F16)
    source = wl.trace(np.matmul, wl.TensorSpec((None, None, None), F16), w)
    agree(source, x, w, place=place)
    agree(source, np.ascontiguousarray(x.transpose(1, 0, 2)).transpose(1, 0, 2), w, place=place)


def test_a_serial_axis_shares_its_tile_with_the_reductions_that_use_it():
    def function(x, w, y):
        return (x * w[:, None]).sum(axis=1) + y.max(axis=1, keepdims=True)

    module = tiled(wl.trace(function, *specs((99, None, None), (99, None), (99, None), dtype=F32)))
    assert max(np.prod(op.result.type.shape) for op in ops(tile.LoadOp, module)) <= BLOCK_ELEMENTS


def test_deep_programs_stay_small():
    def stencil(x):
        for _ in range(30):
            x = (x[:-2] + x[1:-1] + x[2:]) / 3
        return x

    def chain(x):
        for _ in range(60):
            x = np.tanh(x) * x + 1
        return x

    for function in (stencil, chain):
        source = wl.trace(function, *normal(200))
        assert max(len(list(grid.walk())) for grid in kernels(tiled(source))) < 1000
        agree(source, *normal(200))


@everywhere
@pytest.mark.parametrize("partner", [F16, np.int8])
def test_bytes_that_are_made_floats_use_tensor_cores(partner, place):
    a, b = (x.astype(dtype) for x, dtype in zip(normal((40, 64), (64, 24)), (F32, partner)))
    a = (a * 40).clip(-128, 127).astype(np.int8)
    source = wl.trace(lambda a, b: a.astype(F32) @ b.astype(F32), a, b)
    assert on_tensor_cores(tiled(source)) == [True]
    agree(source, a, b, place=place)


@everywhere
def test_attention_in_powers_of_two_stores_no_scores(place):
    def attention(q, k, v):
        scores = q @ k.mT / 5
        powers = np.exp2(scores - scores.max(axis=-1, keepdims=True))
        return powers @ v / powers.sum(axis=-1, keepdims=True)

    arrays = normal((70, 32), (270, 32), (270, 48), dtype=F16)
    source = wl.trace(attention, *arrays)
    assert buffers(tiled(source)) == [(70, 48)]
    agree(source, *arrays, place=place)


@everywhere
@pytest.mark.parametrize("keys", [600, None])
def test_a_weighted_sum_of_vectors_stores_no_weights(keys, place):
    scores, values = normal((3, 1, 600), (3, 600, 72), dtype=F16)
    source = wl.trace(lambda s, v: softmax(s) @ v, *specs((3, 1, keys), (3, keys, 72)))
    assert not any(shape[-1] == keys for shape in buffers(tiled(source)) if keys)
    agree(source, scores, values, place=place)


def test_a_gather_of_which_little_is_used_is_checked_but_not_stored():
    (table,), rows = normal((9, 40)), np.arange(30) % 9
    source = wl.trace(lambda table, rows: np.take(table, rows, axis=0)[:3, :5] + 1, table, rows)
    assert max(map(np.prod, buffers(tiled(source)))) <= len(rows)
    agree(source, table, rows)
    rows[17] += 9
    with pytest.raises(wl.CheckError, match="out of range"):
        run(source, [table, rows])


def test_attention_before_a_narrow_projection_stores_no_scores():
    def block(q, k, v, weight):
        return attend(lambda s: s / 8)(q, k, v) @ weight

    module = tiled(wl.trace(block, *specs(*[(4, 2048, 64)] * 3, (64, 128))))
    assert max(map(np.prod, buffers(module))) <= 4 * 2048 * 128


def test_scores_are_stored_if_they_are_smaller_than_a_very_wide_head():
    module = tiled(wl.trace(attend(lambda s: s / 32), *specs(*[(256, 256, 1024)] * 3)))
    assert 256**3 in map(np.prod, buffers(module))


def test_large_matmuls_with_nothing_in_common_get_tiles_of_their_own():
    """The gradient of the input to three projections is such a sum."""
    shapes = [(8192, 2048), (2048, 2048)] * 3
    module = tiled(wl.trace(lambda p, a, q, b, r, c: p @ a + q @ b + r @ c, *specs(*shapes)))
    assert all(np.prod(op.result.type.shape) >= 128 * 128 for op in ops(tile.MatmulOp, module))


def test_gathers_at_computed_positions_stay_small():
    """Each once copied the reductions in its index, so that a chain of them grew exponentially."""
    torch = pytest.importorskip("torch")

    class Chain(torch.nn.Module):
        def forward(self, x, positions):
            picked = x[:, :-1].gather(1, positions)
            return picked - picked.gather(2, picked.argmin(2, keepdim=True))

    inputs = torch.randn(3, 9, 40), torch.randint(8, (3, 8, 40))
    program = wl.compile(torch.export.export(Chain(), inputs))
    assert program.ir("tile").count("tile.reduce") <= 4
    torch.testing.assert_close(program(*inputs), Chain()(*inputs))


@everywhere
def test_a_reduction_of_a_few_terms_is_elementwise_work(place):
    (points,) = normal((20000, 3))
    source = wl.trace(lambda x: (x / np.sqrt((x * x).sum(1, keepdims=True)), x.max(1), x.argmin(1)), points)
    assert not any(isinstance(op, tile.ReduceOp) for op in tiled(source).walk())
    agree(source, points, place=place)
