"""Grouped and quantized matmuls and convolution against NumPy in f64, at every level and on the GPU."""

import os
import re
from itertools import accumulate, pairwise

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom import interpreter, kernels
from warploom.frontend.language.dtypes import as_dtype
from warploom.kernel_library.grouped import FINE_HEIGHTS, grouped_product

from ..support.kernels import interpret_everywhere, run_on_cpu, run_on_gpu
from ..support.ptxas import assemble
from .test_library import assert_close, normal

bf16, f16 = ml_dtypes.bfloat16, np.float16
THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"


def sequentially(function, *arguments, **keywords):
    module, _, passed = function.trace(*arguments, **keywords)
    results = interpreter.run(module, passed)
    return results[0] if len(results) == 1 else tuple(results)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def call(request):
    """On the CPU, only the tile level unless thorough. `test_fast_path` takes each kernel down to PTX."""
    return run_on_gpu if request.param == "gpu" else run_on_cpu if THOROUGH else sequentially


def reference_grouped(a, b, offsets):
    c = np.zeros((len(a), b.shape[2]))
    for matrix, (start, end) in zip(b, pairwise(offsets)):
        c[start:end] = a[start:end].astype(float) @ matrix.astype(float)
    return c


@pytest.mark.parametrize(
    ("rows", "offsets", "k_size", "columns", "dtype"),
    [
        (400, [0, 0, 128, 129, 129, 400], 72, 264, bf16),
        (90, [7, 40, 61], 37, 19, f16),  # Rows of no group, and nothing aligned.
        (40, [0, 13, 40], 20, 24, np.float32),
        (200, list(accumulate([0, 1, 2] * 66, initial=0)), 16, 8, bf16),
        (0, [0, 0], 16, 8, bf16),
        (9, [0, 4, 9], 0, 8, bf16),
    ],
)
def test_grouped_matmul(call, rows, offsets, k_size, columns, dtype):
    a, b = normal((rows, k_size), dtype), normal((len(offsets) - 1, k_size, columns), dtype, 1)
    offsets = np.array(offsets, np.int64 if dtype is f16 else np.int32)
    assert_close(call(kernels.grouped_matmul, a, b, offsets), reference_grouped(a, b, offsets), dtype)


@pytest.mark.parametrize("last", [0, 1, 64, 65])
def test_groups_around_the_heights_of_a_given_tile(call, last):
    offsets = np.cumsum([128 + last, last, 128 + last, 256 + last])
    a, b = normal((offsets[-1] + last, 16), bf16), normal((3, 16, 392), bf16, 1)
    c = call(kernels.grouped_matmul, a, b, offsets, tile=(128, 256, 16), blocks=2)
    assert_close(c, reference_grouped(a, b, offsets), bf16)


@pytest.mark.parametrize("out_dtype", [bf16, np.float32])
def test_every_fine_height(call, out_dtype):
    """Each group is a row short of one, and is not cut finer for the sake of idle blocks."""
    offsets = np.cumsum([3, *np.subtract(FINE_HEIGHTS, 1), 500])
    a, b = normal((offsets[-1] + 5, 72), bf16), normal((len(offsets) - 1, 72, 264), bf16, 1)
    tiling = {"TILE": (FINE_HEIGHTS[0], 256, 64), "LOWER": FINE_HEIGHTS[1:], "TURNED": True, "BLOCKS": 1}
    c = call(grouped_product, a, b, offsets, as_dtype(out_dtype), **tiling)
    assert_close(c, reference_grouped(a, b, offsets), out_dtype)


@pytest.mark.gpu
def test_large_groups_with_the_default_tiles():
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(0, 700, 14)])
    a, b = normal((offsets[-1], 512), bf16), normal((14, 512, 4104), bf16, 1)
    assert "m64n208k16" in kernels.grouped_matmul.compile(a, b, offsets, arch="sm_90a").ptx
    assert_close(run_on_gpu(kernels.grouped_matmul, a, b, offsets), reference_grouped(a, b, offsets), bf16)


def test_a_transposed_left_operand_keeps_its_stages():
    a, b = np.empty((1024, 8192), f16).T, np.empty((8, 1024, 4096), f16)
    text = kernels.grouped_matmul.compile(a, b, np.zeros(9, np.int32), arch="sm_90a").ir("async")
    assert 'tile.alloc "b" slots 4' in text
    # A group may start at any row, and here the rows are contiguous. Nothing else deserves a remark.
    remarks = set(re.findall(r'warploom.remarks = "([^"]*)"', text))
    assert all(re.fullmatch(r"the access at \S+ moves 2 bytes at a time: [^\\]*", x) for x in remarks)


def test_rows_of_no_group_are_zero_whatever_they_hold(call):
    a, b = np.ones((64, 16), bf16), np.ones((5, 16, 16), bf16)
    a[:16] = a[48:] = np.nan
    c = call(kernels.grouped_matmul, a, b, np.array([16, 16, 24, 32, 32, 48], np.int32), blocks=1)
    assert_array_equal(c.astype(float), np.repeat([0, 16, 16, 0], 16)[:, None] * np.ones(16))


@wl.kernel
def groups_along_k(a, b, offsets):
    c = wl.empty((offsets.shape[0] - 1, 16, 16), wl.f32)
    for g in wl.grid(c.shape[0], blocks=1):
        acc, first, end = 0, offsets[g], offsets[g + 1]
        for k in range(first, end, 16):
            acc += a[:, :end].load((0, k), (16, 16)) @ b[:end].load((k, 0), (16, 16))
        c[g].store((0, 0), acc)
    return c


@pytest.mark.parametrize("run", [run_on_cpu, pytest.param(run_on_gpu, marks=pytest.mark.gpu)])
def test_an_empty_group_does_not_keep_the_accumulator_before_it(run):
    k_sizes = [0, 8, 8, 0, 16]
    offsets = np.cumsum([0, *k_sizes], dtype=np.int32)
    c = run(groups_along_k, np.ones((16, 32), bf16), np.ones((32, 16), bf16), offsets)
    assert_array_equal(c, np.reshape(k_sizes, (5, 1, 1)) * np.ones((16, 16)))


@pytest.mark.parametrize(
    "offsets", [[0, 9, 8], [-1, 4, 16], [0, 4, 17], [0, 2**40, 16], [-(2**63), 2**63 - 1, 3]]
)
def test_bad_offsets_are_reported(call, offsets):
    with pytest.raises(wl.CheckError, match="`offsets` must never decrease"):
        call(
            kernels.grouped_matmul,
            normal((16, 16), bf16),
            normal((2, 16, 8), bf16),
            np.array(offsets),
            trap=False,
        )


def dequantized(packed, scales, k_size):
    """The stored format, as the manual defines it."""
    groups, columns, runs, bits = packed.shape
    words = packed.reshape(groups, columns, runs * bits).astype(np.int64)
    fields = np.concatenate([words >> shift for shift in range(0, 16, bits)], axis=2) % 2**bits
    integers = np.where(fields < 2 ** (bits - 1), fields, fields - 2**bits)
    weights = integers * scales.astype(float)[:, :, None]
    return weights.transpose(0, 2, 1).reshape(groups * runs * 16, columns)[:k_size]


@pytest.mark.parametrize(
    ("rows", "k_size", "columns", "bits", "group", "dtype"),
    [
        (1, 640, 136, 4, 128, bf16),
        (16, 300, 72, 8, 128, bf16),
        (5, 100, 33, 4, 32, f16),
        (130, 512, 64, 8, 256, f16),
        (3, 2048, 16, 4, 64, bf16),  # The sum is split.
    ],
)
def test_quantized_matmul(call, rows, k_size, columns, bits, group, dtype):
    a, b = normal((rows, k_size), dtype), normal((k_size, columns), dtype, 1)
    b[:, 1], b[:, 2] = 0, b[:, 2] * 2e-5
    packed, scales = call(kernels.quantize, b, bits, group)
    weights = dequantized(packed, scales, k_size)
    assert (np.abs(weights - b.astype(float)) <= np.repeat(scales.astype(float), group, 0)[:k_size] / 2).all()
    assert_close(call(kernels.quantized_matmul, a, packed, scales), a.astype(float) @ weights, dtype)


@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_integer_is_unpacked_exactly_at_every_place(call, bits, dtype):
    packed = (np.arange(256 * 2 * bits) // (2 * bits) * 0x0101).astype(np.int16).reshape(1, 256, 2, bits)
    scales = np.ones((1, 256), dtype)
    c = call(kernels.quantized_matmul, np.eye(32, dtype=dtype), packed, scales)
    assert_array_equal(c.astype(float), dequantized(packed, scales, 32))


@pytest.mark.parametrize(("options", "blocks"), [({}, 224), ({"stages": 8}, 112)])
def test_two_small_blocks_share_a_multiprocessor_if_their_rings_fit(options, blocks):
    arguments = zeros(16, 512), zeros(4, 14336, 8, 4, dtype=np.int16), zeros(4, 14336)
    (launch,) = kernels.quantized_matmul.compile(*arguments, arch="sm_90a", **options).launches(*arguments)
    assert launch.grid[0] == blocks
    assert max(assemble(launch.ptx).values()) <= 128


def test_the_packed_format_stays(call):
    b = (np.arange(32) % 15 - 7).astype(f16)[:, None] / 4
    packed, scales = call(kernels.quantize, b, group=32)
    words = [0x2A19, 0x3B2A, 0x4C3B, 0x5D4C, 0x6E5D, 0x7F6E, 0x907F, 0xA190]
    assert_array_equal(packed.view(np.uint16), np.reshape(words, (1, 1, 2, 4)))
    assert_array_equal(scales, np.array([[0.25]], f16), strict=True)


def reference_conv2d(x, weight, stride=1, padding=0, dilation=1):
    (down, across), pads, gaps = (np.broadcast_to(value, 2) for value in (stride, padding, dilation))
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *((pad, pad) for pad in pads)])
    windows = np.lib.stride_tricks.sliding_window_view(
        padded, (weight.shape[2:] - np.int64(1)) * gaps + 1, (2, 3)
    )
    taps = windows[:, :, ::down, ::across, :: gaps[0], :: gaps[1]]
    return np.einsum("nchwrs,ocrs->nohw", taps, weight.astype(float), optimize=True)


def reference_grouped_conv2d(x, weight, bias, groups, **steps):
    parts = zip(np.split(x, groups, 1), np.split(weight, groups))
    return (
        np.concatenate([reference_conv2d(*x, **steps) for x in parts], 1) + bias.astype(float)[:, None, None]
    )


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("images", "filters", "steps", "arrange", "dtype"),
    [
        ((3, 72, 8, 14), (40, 72, 3, 2), {"padding": 1}, channels_last, bf16),
        ((2, 3, 17, 19), (10, 3, 5, 5), {"stride": 2, "padding": 2}, np.asarray, f16),
        (
            (1, 16, 13, 9),
            (8, 16, 2, 3),
            {"stride": (3, 2), "padding": (4, 0), "dilation": (2, 3)},
            channels_last,
            bf16,
        ),
        ((5, 8, 7, 7), (16, 8, 1, 1), {"stride": 2}, channels_last, bf16),
        ((2, 5, 6, 6), (7, 5, 3, 3), {"dilation": 2, "padding": 1}, np.flip, np.float32),
        ((0, 8, 4, 4), (8, 8, 3, 3), {}, channels_last, bf16),
    ],
)
def test_conv2d(call, images, filters, steps, arrange, dtype):
    x, weight = arrange(normal(images, dtype)), arrange(normal(filters, dtype, 1))
    assert_close(call(kernels.conv2d, x, weight, **steps), reference_conv2d(x, weight, **steps), dtype)


@pytest.mark.parametrize(
    ("images", "filters", "groups", "stride"),
    [
        ((2, 16, 5, 6), (8, 16, 3, 3), 1, 1),
        ((2, 48, 5, 6), (48, 24, 2, 3), 2, 1),
        ((1, 6, 7, 7), (6, 2, 3, 3), 3, 2),
    ],
)
def test_conv2d_with_a_bias_and_groups(call, images, filters, groups, stride):
    x, weight = channels_last(normal(images, bf16)), channels_last(normal(filters, bf16, 1))
    keywords = {"bias": normal(filters[:1], bf16, 2), "groups": groups, "stride": stride, "padding": 1}
    assert_close(
        call(kernels.conv2d, x, weight, **keywords), reference_grouped_conv2d(x, weight, **keywords), bf16
    )


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "most"), [(np.uint8, None, 2**31), (np.int8, None, 2**31), (f16, np.uint8, 255)]
)
def test_conv2d_converts_as_a_store_does(call, dtype, out_dtype, most):
    x, weight = np.arange(256).reshape(1, 16, 4, 4).astype(dtype), np.ones((8, 16, 1, 2), dtype)
    weight[:4, 1:] = 0
    found = call(kernels.conv2d, x, weight, out_dtype=out_dtype)
    np.testing.assert_array_equal(found, np.minimum(reference_conv2d(x, weight), most))


def test_conv2d_is_not_compiled_again_for_ever():
    weight, modules = normal((3, 2, 2, 5), f16, 1), set()
    for height in range(2, 9):
        x = normal((1, 2, height, 6), f16)
        modules.add(str(kernels.conv2d.trace(x, weight)[0]))
    assert len(modules) == 5
    assert_close(sequentially(kernels.conv2d, x, weight), reference_conv2d(x, weight), f16)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"groups": 0}, "`groups` is 0"),
        ({"groups": 3}, r"\[O, C / 3, R, S\], where 3 groups divide C and O"),
        ({"groups": 1}, r"\[N, C, H, W\] and \[O, C, R, S\]"),
        ({"groups": 2, "bias": np.zeros((1, 4), np.float32)}, r"`bias` has the shape \(1, 4\)"),
    ],
)
def test_conv2d_refuses_what_does_not_fit(keywords, message):
    with pytest.raises(wl.ArgumentError, match=message):
        kernels.conv2d(np.zeros((1, 6, 8, 8), f16), np.zeros((4, 3, 3, 3), f16), **keywords)


def _grouped():
    arguments = normal((150, 72), bf16), normal((3, 72, 72), bf16, 1), np.array([2, 140, 140, 147], np.int32)
    return kernels.grouped_matmul, arguments, {"tile": (128, 64, 64)}, reference_grouped(*arguments)


def _grouped_in_three_heights():
    arguments = normal((400, 72), bf16), normal((3, 72, 136), bf16, 1), np.array([0, 205, 212, 400], np.int32)
    tiling = {"TILE": (208, 256, 64), "LOWER": (192, 32), "TURNED": True, "BLOCKS": 1, "blocks": 1}
    return grouped_product, arguments, {"DTYPE": wl.bf16, **tiling}, reference_grouped(*arguments)


def _quantized():
    """Any words, so that the most negative integer occurs too."""
    packed = np.random.default_rng(0).integers(-(2**15), 2**15, (3, 72, 4, 4), np.int16)
    a, scales = normal((3, 184), bf16), normal((3, 72), bf16, 1)
    expected = a.astype(float) @ dequantized(packed, scales, 184)
    return kernels.quantized_matmul, (a, packed, scales), {}, expected


def _convolution():
    x, weight = channels_last(normal((3, 40, 4, 7), bf16)), channels_last(normal((72, 40, 3, 2), bf16, 1))
    keywords = {"padding": 1, "tile": (128, 64, 32), "split": 1}
    return kernels.conv2d, (x, weight), keywords, reference_conv2d(x, weight, padding=1)


@pytest.mark.skipif(not THOROUGH, reason="set WARPLOOM_THOROUGH=1")
@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
@pytest.mark.parametrize("case", [_grouped, _quantized, _convolution])
def test_other_targets(case, arch):
    function, arguments, keywords, expected = case()
    program = function.compile(*arguments, arch=arch, **keywords)
    assert_close(interpret_everywhere(program, arguments), expected, bf16)
    assemble(program.ptx)


@pytest.mark.parametrize(
    ("case", "signs"),
    [
        (_grouped, ["3d.shared::cluster.global", "3d.global.shared"]),
        (_grouped_in_three_heights, ["m64n208k16", "m64n192k16", "m64n32k16", "atom.global"]),
        (_quantized, ["lop3", "fma.rn.bf16x2", "cache_hint"]),
        (_convolution, ["4d.shared::cluster.global", "4d.global.shared"]),
    ],
)
def test_fast_path(case, signs):
    function, arguments, keywords, expected = case()
    program = function.compile(*arguments, arch="sm_90a", **keywords)
    assert_close(interpret_everywhere(program, arguments), expected, bf16)
    assert "remarks" not in program.ir("async") and all(sign in program.ptx for sign in signs)
    assemble(program.ptx)


def test_stacked_windows_without_tma():
    """A program takes any strides, and its general variant then copies the same windows with threads."""
    function, arguments, keywords, expected = _convolution()
    program = function.compile(*arguments, arch="sm_90a", **keywords)
    planar = [np.ascontiguousarray(x[:count]) for x, count in zip(arguments, (1, 9))]
    assert_close(interpret_everywhere(program, planar), expected[:1, :9], bf16)


@wl.kernel
def twiddle(x, y):
    signed = x.load(0, 256)
    bits = signed.bitcast(wl.u16)
    results = [
        bits << 3 & 0x3F0F | 0x0120,
        (bits ^ 0x8421) >> 5 ^ 0x11,
        (0x0F0F | bits) << 1 >> 3,
        (signed >> 2 & 0x7000).bitcast(wl.u16),
        (bits + 1) & 0x3FFF,
        (bits.astype(wl.u8).astype(wl.u16) | 0x100) >> 0,
    ]
    for row, result in enumerate(results):
        y[row].store(0, result.bitcast(wl.bf16))


def test_bit_operations_on_pairs():
    x, y = np.random.default_rng(0).integers(-(2**15), 2**15, 256, np.int16), zeros(6, 256)
    module, options, passed = twiddle.trace(x, y, warps=1)
    program, expected = wl.compile(module, **options), zeros(6, 256)
    program.interpret(x, expected, level="tile")
    program.interpret(*passed, level="ptx")
    assert "lop3" in program.ptx
    assert_array_equal(y.view(np.uint16), expected.view(np.uint16))


def zeros(*shape, dtype=bf16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (kernels.grouped_matmul, (zeros(4, 8), zeros(8, 8), np.arange(3)), r"\[M, K\] and \[G, K, N\]"),
        (kernels.grouped_matmul, (zeros(4, 8), zeros(2, 8, 8), np.arange(2)), "give 3 integers"),
        (kernels.grouped_matmul, (zeros(4, 8), zeros(2, 8, 8), zeros(3)), "give 3 integers"),
        (kernels.quantize, (zeros(8, 8), 3), "`bits` is 3; give one of 4, 8"),
        (kernels.quantize, (zeros(8, 8), 4, 100), "`group` is 100"),
        (kernels.quantize, (zeros(8, 8), 4, np.array([32, 64])), "`group` is array"),
        (kernels.quantized_matmul, (zeros(1, 32), zeros(32, 8), zeros(1, 8)), "one call of `quantize`"),
        (kernels.quantized_matmul, (zeros(1, 33), zeros(1, 8, 2, 4, dtype=np.int16), zeros(1, 8)), "K fills"),
        (kernels.quantized_matmul, (zeros(1, 8, dtype=float), zeros(1), zeros(1)), "float16 or bfloat16"),
        (kernels.conv2d, (zeros(1, 3, 8, 8), zeros(4, 2, 3, 3)), r"\[N, C, H, W\] and \[O, C, R, S\]"),
        (kernels.conv2d, (zeros(1, 3, 2, 8), zeros(4, 3, 3, 3)), "does not fit an image"),
        (kernels.conv2d, (zeros(1, 3, 8, 8), zeros(4, 3, 3, 3), 0), "`stride` is 0"),
        (kernels.conv2d, (zeros(1, 3, 8, 8), zeros(4, 3, 3, 3, dtype=f16)), "`weight` float16"),
    ],
)
def test_refusals(function, arguments, message):
    with pytest.raises(wl.ArgumentError, match=message):
        function(*arguments)


@pytest.mark.parametrize("tile", [64, (64,), (0, 64, 64), (64, 64, 64.0), "big"])
@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("matmul", 2),
        ("conv2d", 2),
        ("grouped_matmul", 3),
        ("quantized_matmul", 3),
        ("sparse_matmul", 3),
        ("scaled_matmul", 4),
    ],
)
def test_a_malformed_tile_is_refused_before_any_kernel_sees_it(name, arrays, tile):
    with pytest.raises(wl.ArgumentError, match=f"{name}: `tile` is .*; give three positive extents"):
        getattr(kernels, name)(*[zeros(8, 8)] * arrays, tile=tile)
