"""`kernels.attention_backward` against PyTorch's autograd in float64."""

import math
import os
import re

import numpy as np
import pytest

import warploom as wl
from warploom import interpreter, kernels

from ..support.ptxas import assemble
from ..support.strided import from_gpu, to_gpu
from .test_attention import alibi, at, inputs, same_document

torch = pytest.importorskip("torch")
thorough = pytest.mark.skipif(not os.environ.get("WARPLOOM_THOROUGH"), reason="set WARPLOOM_THOROUGH=1")


def soft_cap(s, batch, head, query, key):
    return 2 * (torch if isinstance(s, torch.Tensor) else wl).tanh(s / 2)


def undefined_where_hidden(s, batch, head, query, key):
    return s * (query - key + 1.0) ** -0.5


def in_bands(batch, head, query, key):
    return wl.where(head == 0, key <= query, (key >= 128) & (key != 290) & (query > 3))


def run(function, level, *arrays, arch=None, **keywords):
    if level == "gpu":
        moved = {name: to_gpu(x) if isinstance(x, np.ndarray) else x for name, x in keywords.items()}
        return [from_gpu(x) for x in function(*map(to_gpu, arrays), **moved)]
    if level == "tile":  # A call would also lower the kernels, which takes far longer than running them.
        module, _, arguments = function.trace(*arrays, **keywords)
        return interpreter.run(module, arguments)
    extra = [x for x in keywords.values() if isinstance(x, np.ndarray)]
    return function.compile(*arrays, arch=arch, **keywords).interpret(*arrays, *extra, level=level)


@wl.kernel
def uniform(out, seed):
    for b, h, i in wl.grid(out.shape[:3]):
        out[b, h, i].store(0, wl.rand(seed, b, h, i, wl.arange(512)))


@wl.kernel
def secrets(out, seed):
    for b, h in wl.grid(out.shape):
        out[b, h] = wl.randint(seed, b, h).astype(wl.i64)


def in_patches(out, seed):
    """The numbers of `fast_dropout`, for one score at a time."""
    secrets(secret := np.empty(out.shape[:2], np.int64), seed)
    secret, (query, key) = secret.astype(np.uint64)[:, :, None, None], np.indices(out.shape[2:], np.uint64)
    left, right = query - (query & 8), key - (key & 8)
    for _ in range(10):
        product = left * 0xD256D193
        left, right, secret = (product >> 32 ^ secret ^ right) % 2**32, product % 2**32, secret + 0x9E3779B9
    word = np.where(query & 8, right, left)
    out[:] = np.where(key & 8, word % 2**16, word >> 16) / 2**16


def autograd(dtype, grad, q, k, v, grad_lse=None, causal=False, scale=None, window=(None, None), **more):
    """The gradients of attention as a model writes it out, with the softmax in at least f32."""

    def tensor(x, dtype=dtype):
        return torch.from_numpy(x.astype(np.float64)).to(dtype)

    leaves, wide = [tensor(x).requires_grad_() for x in (q, k, v)], torch.promote_types(dtype, torch.float32)
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in leaves[1:])
    s = (leaves[0] @ keys.mT).to(wide) * (scale or q.shape[3] ** -0.5)
    place = torch.from_numpy(np.indices(s.shape))
    ahead = place[3] - place[2] - (k.shape[2] - q.shape[2])
    before, after = (math.inf if side is None else side for side in window)
    kept = (ahead >= -before) & (ahead <= (0 if causal else after))
    if "mask" in more:
        kept &= more["mask"](*place)
    if "bias" in more and more["bias"].dtype == bool:
        kept &= torch.from_numpy(more["bias"])
    elif "bias" in more:
        s = s + (bias := tensor(more["bias"], wide).requires_grad_())
        leaves += [bias] if more.get("bias_gradient") else []
    if "score" in more:
        s = more["score"](s.where(kept, 0), *place)
    seen = kept.any(3, keepdim=True)
    s = s.where(kept, -math.inf).where(seen, 0)
    p = s.softmax(3) * seen
    if "dropout" in more:
        draw = in_patches if more.get("fast_dropout") else uniform
        draw(draws := np.empty(s.shape, np.float32), int(np.ravel(more["seed"])[0]))
        p = p * torch.from_numpy(draws >= np.float32(more["dropout"])) / (1 - more["dropout"])
    loss = ((p.to(dtype) @ values) * tensor(grad)).sum()
    if grad_lse is not None:
        loss = loss + (s.logsumexp(3) * tensor(grad_lse, wide)).sum()
    return [x.double().numpy() for x in torch.autograd.grad(loss, leaves)]


def check(level, arrays, grad_lse=None, options=(), **keywords):
    """The error against float64 is at most twice that of eager PyTorch in the same dtype."""
    grad = np.random.default_rng(1).standard_normal(arrays[0].shape).astype(arrays[0].dtype)
    saved = run(kernels.attention, "tile", *arrays, lse=True, **keywords)
    ours = run(
        kernels.attention_backward,
        level,
        grad,
        *arrays,
        *saved,
        **keywords,
        grad_lse=grad_lse,
        **dict(options),
    )
    exact, eager = (
        autograd(dtype, grad, *arrays, grad_lse, **keywords)
        for dtype in (torch.float64, getattr(torch, grad.dtype.name))
    )
    for x, actual, wanted, theirs in zip(arrays, ours, exact, eager, strict=True):
        assert (actual.shape, actual.dtype) == (x.shape, x.dtype)
        assert np.abs(actual.astype(np.float64) - wanted).max() <= 2 * np.abs(theirs - wanted).max()
    return ours


RANDOM = np.random.default_rng(2)
QUERY, KEY = np.ogrid[:300, :420]
BANDS = np.stack([KEY <= QUERY, (KEY >= 128) & (KEY != 290) & (QUERY > 3)])
CASES = {
    "dim 64": (inputs(200, 300), {}),
    "dim 128, causal, grouped": (inputs(150, 270, 128, heads=(2, 1)), {"causal": True}),
    "dim 96, f16": (inputs(130, 200, 96, dtype=np.float16), {}),
    "dim 192": (inputs(70, 90, 192), {}),
    "dim 256, causal": (inputs(140, 170, 256), {"causal": True}),
    "dim 35, batch": (inputs(33, 17, 35, heads=(4, 2), batch=2), {"scale": -0.3}),
    "rows with no key": (inputs(300, 130), {"causal": True}),
    "one query": (inputs(1, 200, heads=(4, 1)), {}),
    "window": (inputs(400, 500), {"window": (150, 20)}),
    "soft cap": (inputs(70, 200), {"score": soft_cap, "causal": True}),
    "alibi": (inputs(70, 200, heads=(2, 2)), {"score": alibi}),
    "undefined where hidden": (inputs(70, 70), {"score": undefined_where_hidden, "causal": True}),
    "own mask": (inputs(200, 200), {"mask": same_document}),
    "dropout": (inputs(100, 150, heads=(2, 1)), {"dropout": 0.25, "seed": 7}),
    "fast dropout": (inputs(100, 150, heads=(2, 1)), {"dropout": 0.25, "seed": 7, "fast_dropout": True}),
    "fast dropout, few queries": (
        inputs(11, 90, heads=(2, 1)),
        {"dropout": 0.5, "seed": 7, "fast_dropout": True},
    ),
    "seed in an array": (inputs(40, 50), {"dropout": 0.5, "seed": np.array([2**40 + 1])}),
    "bias": (inputs(70, 90, heads=(2, 2)), {"bias": RANDOM.standard_normal((2, 70, 90), np.float32)}),
    "aligned bias": (inputs(70, 136, batch=2), {"bias": RANDOM.standard_normal((70, 136), np.float32)}),
    "padding mask": (inputs(9, 90, batch=2), {"bias": RANDOM.random((2, 1, 1, 90)) < 0.7}),
    "mask for each head": (inputs(300, 420, heads=(2, 1)), {"bias": BANDS}),
    "mask for each batch": (inputs(300, 420, 96, batch=2), {"bias": BANDS[:, None], "causal": True}),
    "mask and soft cap": (inputs(40, 90, batch=2), {"bias": RANDOM.random(90) < 0.7, "score": soft_cap}),
    "mask of few queries, soft cap": (inputs(4, 90), {"bias": RANDOM.random(90) < 0.7, "score": soft_cap}),
    "mask that hides all": (inputs(40, 90), {"bias": np.zeros((40, 90), bool)}),
    "gradient of lse": (inputs(70, 90), {"grad_lse": RANDOM.standard_normal((1, 1, 70), np.float32)}),
}


@at("tile", pytest.param("async", marks=thorough))
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, level):
    arrays, keywords = CASES[name]
    check(level, arrays, options={"blocks": 2}, **keywords)


@at("tile", pytest.param("async", marks=thorough))
@pytest.mark.parametrize(
    "name", ["dim 128, causal, grouped", "window", "soft cap", "fast dropout", "mask for each head"]
)
def test_deterministic_gradients(name, level):
    arrays, keywords = CASES[name]
    check(level, arrays, options={"deterministic": True}, **keywords)


@pytest.mark.parametrize(
    "name, level",
    [pytest.param("dim 64", "async", marks=thorough), ("dim 128, causal, grouped", "ptx")],
)
def test_the_schedule_has_no_race(name, level):
    arrays, keywords = CASES[name]
    check(level, arrays, options={"blocks": 2}, **keywords)


@at("tile", pytest.param("async", marks=thorough))
@pytest.mark.parametrize(
    "shape, more",
    [
        ((2, 70, 140), {"causal": True}),
        ((2, 2, 70, 140), {"causal": True, "score": soft_cap}),
        ((2, 1, 1, 140), {"dropout": 0.25, "seed": 7, "fast_dropout": True}),
        pytest.param((1, 70, 140), {"dropout": 0.25, "seed": 7, "fast_dropout": True}, marks=thorough),
    ],
)
def test_the_gradient_by_a_bias(level, shape, more):
    arrays, keywords = (
        inputs(70, 140, heads=(2, 1), batch=2),
        more | {"bias": RANDOM.standard_normal(shape, np.float32)},
    )
    grad = RANDOM.standard_normal(arrays[0].shape).astype(arrays[0].dtype)
    saved = run(kernels.attention, "tile", *arrays, lse=True, **keywords)
    ours = run(kernels.attention_backward, level, grad, *arrays, *saved, **keywords, bias_gradient=True)
    ours = [*ours[:3], torch.from_numpy(np.array(ours[3])).sum_to_size(shape).numpy()]
    exact, eager = (
        autograd(x, grad, *arrays, **keywords, bias_gradient=True) for x in (torch.float64, torch.bfloat16)
    )
    for found, wanted, theirs in zip(ours, exact, eager, strict=True):
        assert np.linalg.norm(found.astype(np.float64) - wanted) <= 2 * np.linalg.norm(theirs - wanted)


@at("tile", pytest.param("ptx", marks=thorough))
@pytest.mark.parametrize("scale", [None, pytest.param(-0.3, marks=thorough)])
def test_a_packed_mask_skips_the_keys_that_it_hides(level, scale):
    q, k, v = inputs(300, 420, heads=(2, 2))
    wanted = run(kernels.attention, "tile", q, k, v, lse=True, scale=scale, mask=in_bands)
    v[:, 0, 384:], v[:, 1, :128] = np.nan, np.nan
    for found, expected in zip(
        run(kernels.attention, level, q, k, v, lse=True, scale=scale, bias=BANDS), wanted
    ):
        np.testing.assert_allclose(found.astype(np.float32), expected.astype(np.float32), atol=0.02)


@pytest.mark.parametrize(
    "dim, keywords",
    [
        (128, {"causal": True}),
        pytest.param(64, {}, marks=thorough),
        pytest.param(128, {"dropout": 0.1, "seed": 7, "fast_dropout": True}, marks=thorough),
    ],
)
def test_the_usual_kernels_neither_spill_nor_serialise(dim, keywords):
    q, k, v = inputs(256, 256, dim)
    program = kernels.attention_backward.compile(q, q, k, v, q, np.zeros(q.shape[:3], np.float32), **keywords)
    head, *entries = re.split(r"(?=\.visible \.entry)", program.ptx)
    assert len(assemble(head + "".join(x for x in entries if "_strided" not in x.partition("(")[0]))) == 3
    assert "cp.reduce.async.bulk.tensor" in program.ptx and 'warp.role "store"' in program.ir("async")
    assert "evict_first" not in program.ptx  # Every work tile of a head reads the same queries.


def test_an_odd_length_keeps_the_fast_variant_of_the_forward_pass():
    arrays = inputs(197, 197)
    (launch,) = kernels.attention.compile(*arrays, lse=True).launches(*arrays)
    assert "strided" not in launch.name


@at(pytest.param("async", marks=thorough))
def test_two_blocks_share_the_queries(level, monkeypatch):
    monkeypatch.setitem(kernels.attention_backward.__wrapped__.__globals__, "PAIRED_QUERIES", 0)
    check(level, inputs(130, 200, 128, heads=(2, 1)))


@thorough
@pytest.mark.parametrize("options", [{"tile": (64, 64)}, {"cluster": 2}, {"stages": 1}], ids=str)
def test_overrides(options):
    check("async", inputs(130, 300, 128), options=options)


@thorough
@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
def test_other_targets(arch):
    check("async", inputs(70, 140), options={"arch": arch}, causal=True)


@at("tile")
def test_heads_that_share_a_work_tile(level, monkeypatch):
    monkeypatch.setitem(kernels.attention_backward.__wrapped__.__globals__, "FEW_WAVES", 0)
    check(level, inputs(70, 140, heads=(4, 2)), causal=True)


@at("tile")
def test_results_are_laid_out_like_their_inputs(level):
    q, k, v = inputs(70, 80, heads=(2, 2))
    q, v = (np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (q, v))
    results = check(level, [q, k, v])
    if level != "gpu":
        assert [x.strides for x in (*results, *run(kernels.attention, level, q, k, v))] == [
            x.strides for x in (q, k, v, q)
        ]


@at("tile")
@pytest.mark.parametrize("queries, keys", [(0, 5), (3, 0)])
def test_empty_sequences(level, queries, keys):
    q, k, v = inputs(queries, keys)
    results = run(
        kernels.attention_backward, level, q, q, k, v, *run(kernels.attention, "tile", q, k, v, lse=True)
    )
    assert [x.shape for x in results] == [x.shape for x in (q, k, v)]
    assert not any(x.astype(np.float32).any() for x in results)


def test_deterministic_mode_has_no_atomic_sum():
    q, k, v = inputs(70, 80, heads=(2, 1))
    arrays = q, q, k, v, q, np.zeros(q.shape[:3], np.float32)
    usual, ordered = (
        str(kernels.attention_backward.trace(*arrays, deterministic=x)[0]) for x in (False, True)
    )
    assert "combine" in usual and "combine" not in ordered and "atomic" not in ordered


@pytest.mark.gpu
def test_deterministic_mode_repeats_bit_for_bit():
    q, grad = torch.randn(2, 2, 8, 3000, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 2, 2, 3000, 128, device="cuda", dtype=torch.bfloat16)
    saved = kernels.attention(q, k, v, lse=True)
    first, *others = (kernels.attention_backward(grad, q, k, v, *saved, deterministic=True) for _ in range(5))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other))


@pytest.mark.parametrize(
    "changes, complaint",
    [
        ({"grad": inputs(5, 4)[0]}, r"`grad` holds bf16 in the shape \(1, 1, 5, 64\); give bf16"),
        ({"lse": np.zeros((1, 1, 4))}, "`lse` holds f64"),
        ({"grad_lse": np.zeros(4, np.float32)}, r"give f32 in the shape \(1, 1, 4\)"),
        ({"tile": (64, 64, 64)}, "the numbers of queries and keys"),
        ({"bias": np.zeros((3, 4), np.float32)}, "must broadcast"),
        ({"bias": np.zeros((4, 4), np.int32)}, "give floats to add"),
        ({"bias_gradient": True}, "there is no `bias`"),
        ({"bias_gradient": True, "bias": np.ones((4, 4), bool)}, "convert it to a float dtype"),
        ({"dropout": 0.1, "seed": np.zeros(2, np.int64)}, "an array of one"),
    ],
)
def test_refusals(changes, complaint):
    q, k, v = inputs(4, 4)
    arguments = {"grad": q, "q": q, "k": k, "v": v, "out": q, "lse": np.zeros((1, 1, 4), np.float32)}
    with pytest.raises(wl.ArgumentError, match=complaint):
        kernels.attention_backward(**arguments | changes)


@thorough
def test_the_widest_heads_fit_the_smallest_shared_memory():
    check("async", inputs(40, 70, 256), options={"arch": "sm_86"}, bias=BANDS[0, :40, :70])
