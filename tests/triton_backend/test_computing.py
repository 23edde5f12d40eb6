"""The arithmetic and the tensor ops of `triton.language`, with the meanings that they have in Triton."""

# Triton has no `*` inside a tuple.
# ruff: noqa: RUF005
import math
import re

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", reason="the extra `triton` is not installed")
tl = triton.language

from triton.language.extra import libdevice  # noqa: E402

assert_close = torch.testing.assert_close


@triton.jit
def _applying(out, inputs, FUNCTION: tl.constexpr, SHAPE: tl.constexpr):
    at = tl.arange(0, SHAPE[0] * SHAPE[1])
    x = tl.reshape(tl.load(inputs[0] + at), SHAPE)
    results = FUNCTION(x, tl.reshape(tl.load(inputs[1] + at), SHAPE))
    for n in tl.static_range(len(results)):
        flat = tl.ravel(results[n])
        tl.store(out[n] + tl.arange(0, flat.numel), flat)


def check(function, x, y, expected, exact=True):
    """`function` takes two matrices, and gives a tuple of tensors."""
    x, y = torch.atleast_2d(x, y)
    outputs = tuple(torch.zeros(each.shape, dtype=each.dtype) for each in expected)
    _applying[(1,)](outputs, (x, y), function, tuple(x.shape))
    for number, (got, wanted) in enumerate(zip(outputs, expected)):
        tolerances = {"rtol": 0, "atol": 0} if exact else {}
        assert_close(
            got, wanted, equal_nan=True, msg=lambda text, n=number: f"result {n}: {text}", **tolerances
        )


@triton.jit
def _integers(x, y):
    u, v = x.to(tl.uint32), y.to(tl.uint32)
    unsigned = (
        (u // v).to(tl.int64),
        (u >> 3).to(tl.int64),
        u < v,
        u.to(tl.float64),
        tl.umulhi(u, v).to(tl.int64),
    )
    return (x // y, x % y, x >> 3, x << 30, tl.abs(x), (x > 0) + (y > 0), x.to(tl.int8)) + unsigned


def test_integers_truncate_wrap_and_keep_their_sign(device, simulated):
    x = torch.tensor([-7, 7, -7, 7, 0, -(2**31) + 1, 2**31 - 1, 300], dtype=torch.int32)
    y = torch.tensor([2, -2, -2, 2, 5, 3, -1, 7], dtype=torch.int32)
    u, v = x.long() % 2**32, y.long() % 2**32
    high = torch.tensor([a * b >> 32 for a, b in zip(u.tolist(), v.tolist())])
    signed = x.div(y, rounding_mode="trunc"), x.fmod(y), x >> 3, x << 30, x.abs(), (x > 0) ^ (y > 0), x.char()
    check(_integers, x, y, [*signed, u // v, u >> 3, u < v, u.double(), high])


@triton.jit
def _floats(x, y):
    keeping = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    narrow = (
        x.to(tl.float16, fp_downcast_rounding="rtz"),
        x.to(tl.bfloat16),
        x.to(tl.float8e4nv).to(tl.float32),
    )
    return (tl.maximum(x, y), keeping, tl.clamp(x, -1, 1), x != y, tl.div_rn(x, y), tl.sqrt_rn(y)) + narrow


def test_floats_treat_nan_and_round_as_in_triton(device):
    x = torch.tensor([math.nan, 1.0009, -1.0009, 1e5, 0.3, -7.5, 2, 1e-9])
    y = torch.tensor([8, 3, 7, 11, math.nan, 2, 2, 0.1])
    towards_zero = torch.tensor([math.nan, 1, -1, 65504, 0.2998046875, -7.5, 2, 0]).half()
    saturated = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    expected = x.fmax(y), x.maximum(y), x.nan_to_num(-1).clamp(-1, 1), x != y, x / y, y.sqrt()
    check(_floats, x, y, [*expected, towards_zero, x.bfloat16(), saturated])


@triton.jit
def _library(x, y):
    n = (y * 8).to(tl.int32)
    return (
        libdevice.tanh(x), libdevice.log1p(y), libdevice.pow(y, x), libdevice.atan2(x, y), libdevice.erfc(x),
        libdevice.round(x), libdevice.rint(x), libdevice.sinpi(x), libdevice.cospi(x), libdevice.ldexp(x, n),
        libdevice.fast_expf(x), libdevice.exp10(y), libdevice.normcdf(x), libdevice.pow(x, n),
        libdevice.popc(n),
        libdevice.signbit(x), libdevice.isinf(1 / x), libdevice.float2int_rd(x), libdevice.float_as_int(x),
        libdevice.float_as_int(libdevice.nextafter(x, y)),
        libdevice.ilogb(x), libdevice.logb(x * 1e-40), libdevice.tgamma(x), libdevice.erfcx(x * x * x),
        libdevice.norm3d(x, y, y), libdevice.brev(n), libdevice.byte_perm(n, -n, 0x4750),
    )  # fmt: skip


def test_libdevice(device):
    x, y = torch.tensor([-2.5, -1, -0.49999997, 0, 0.5, 1.5, 2.25, 3]), torch.arange(1, 9) / 8
    n, angles = torch.arange(1, 9, dtype=torch.int32), x.double() * math.pi
    check(_library, x, y, [
        x.tanh(), y.log1p(), y**x, x.atan2(y), x.erfc(),
        torch.tensor([-3.0, -1, 0, 0, 1, 2, 2, 3]), x.round(), angles.sin().float(), angles.cos().float(),
        x * 2**n, x.exp(), 10**y, torch.special.ndtr(x), x**n, torch.tensor([1, 1, 2, 1, 2, 2, 3, 1]).int(),
        x.signbit(), x == 0, x.floor().int(), x.view(torch.int32), x.nextafter(y).view(torch.int32),
        torch.tensor([1, 0, -2, -(2**31), -1, 0, 1, 1]).int(),
        (x * 1e-40).double().abs().log2().floor().float(),
        torch.tensor([{-1: math.nan, 0: math.inf}.get(each) or math.gamma(each) for each in x.tolist()]),
        torch.special.erfcx(x**3), (x * x + 2 * y * y).sqrt(),
        torch.tensor([int(f"{each:032b}"[::-1], 2) for each in range(1, 9)]).int(), (-n << 24) | 0xFFFF00 | n,
    ], exact=False)  # fmt: skip


@triton.jit
def _then(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def _larger_in_size(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def _folds(x, y):
    _, recurrence = tl.associative_scan((y, x), 1, _then)
    sums = tl.sum(x, 0), tl.sum(x)[None], tl.cumsum(x, 1), tl.cumsum(x, 0, reverse=True)
    return sums + (tl.argmax(x, 1), tl.argmin(y, 0), tl.reduce(x, 1, _larger_in_size), recurrence)


def test_reductions_and_scans(device, simulated):
    x, y = torch.randperm(64).reshape(4, 16).float() - 20.25, torch.randint(-1, 2, (4, 16)).float()
    state = torch.zeros(4)
    recurrence = torch.stack([state := state * y[:, t] + x[:, t] for t in range(16)], 1)
    sums = x.sum(0), x.sum()[None], x.cumsum(1), x.flip(0).cumsum(0).flip(0)
    largest = x.gather(1, x.abs().argmax(1, keepdim=True))[:, 0]
    check(_folds, x, y, [*sums, x.argmax(1).int(), y.argmin(0).int(), largest, recurrence])


@triton.jit
def _halve_if_even(x):
    if x % 2 == 0:
        return x // 2
    return 3 * x + 1


@triton.jit
def _rearranging(x, y):
    even, odd = tl.split(tl.reshape(x, (4, 4, 2)))
    counts = tl.histogram(tl.ravel(y), 8, mask=tl.ravel(x) > 10)
    moved = tl.trans(x), even - odd, tl.interleave(x, y), tl.flip(x, 1), tl.gather(x, y, 1)
    return moved + (tl.sort(x, descending=True), counts, tl.map_elementwise(_halve_if_even, x))


def test_rearranging(device):
    x, y = torch.randperm(32, dtype=torch.int32).reshape(4, 8), torch.randint(8, (4, 8), dtype=torch.int32)
    moved = x.T, x[:, ::2] - x[:, 1::2], torch.stack([x, y], -1), x.flip(1), x.gather(1, y.long())
    counts, mapped = y[x > 10].bincount(minlength=8).int(), torch.where(x % 2 == 0, x // 2, 3 * x + 1)
    check(_rearranging, x, y, [*moved, x.sort(descending=True).values, counts, mapped])


@triton.jit
def _precisions(x, y):
    exact, split = tl.dot(x, y, input_precision="ieee"), tl.dot(x, y, input_precision="tf32x3")
    return tl.dot(x, y), exact, split


def test_a_dot_of_f32_is_tf32_unless_it_says_otherwise(device, simulated):
    x, identity = torch.full((16, 16), 1 + 2.0**-10 + 2.0**-14), torch.eye(16)
    check(_precisions, x, identity, [x - 2.0**-14, x, x])


@triton.jit
def _dots(x, y):
    small = tl.dot(x.to(tl.int8), y.to(tl.int8), out_dtype=tl.int32)
    half = tl.dot(x.to(tl.float16), y.to(tl.float16), x.to(tl.float16), out_dtype=tl.float16)
    batched = tl.dot(tl.reshape(x, (2, 16, 32)), tl.reshape(y, (2, 32, 16)))
    return small, half, tl.dot(x.to(tl.float8e4nv), y.to(tl.float8e5)), batched


def test_dots_of_other_dtypes_and_in_batches(device):
    x, y = torch.randint(-4, 5, (2, 32, 32)).float()
    batched = x.reshape(2, 16, 32) @ y.reshape(2, 32, 16)
    check(_dots, x, y, [(x @ y).int(), (x @ y + x).half(), x @ y, batched])


@triton.jit
def _scaled(a, scales, b, out):
    rows = tl.arange(0, 32)[:, None]
    left, factors = tl.load(a + rows * 32 + tl.arange(0, 32)), tl.load(scales + rows * 2 + tl.arange(0, 2))
    right = tl.load(b + tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32))
    tl.store(out + rows * 32 + tl.arange(0, 32), tl.dot_scaled(left, factors, "e2m1", right, None, "bf16"))


def test_a_scaled_dot_decodes_fp4(device):
    a, scales = torch.randint(256, (32, 32)), torch.randint(126, 130, (32, 2))
    b, out = torch.randint(-3, 4, (64, 32)).bfloat16(), torch.empty(32, 32)
    _scaled[(1,)](a.byte(), scales.byte(), b, out)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    left = torch.cat([values, -values])[torch.stack([a & 15, a >> 4], -1).flatten(1)]
    assert torch.equal(out, (left * 2.0 ** (scales - 127).repeat_interleave(32, 1)) @ b.float())


@triton.jit
def _random(x, y):
    return [word.to(tl.int64) for word in tl.randint4x(0, x)]


def test_random_numbers_are_philox(device):
    """These are the published answers of Philox4x32-10 for a counter and a key of zero."""
    zeros = torch.zeros(2, dtype=torch.int32)
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    check(_random, zeros, zeros, [torch.tensor([word, word]) for word in words])


@triton.jit
def _multiply_add(x, out):
    at = tl.arange(0, 64)
    values = tl.load(x + at)
    tl.store(out + at, values * values + tl.load(out + at))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_products_are_rounded_when_fusion_is_off(device, simulated, dtype):
    x = torch.randn(64, dtype=dtype)
    launch = _multiply_add[(1,)](x, out := -(x * x), enable_fp_fusion=False)
    assert not out.any()
    assert not re.search(r"\bmul\.f(32|64)", launch.asm["ptx"])  # ptxas would fuse it.
