"""MXFP8, MXFP6, MXFP4 and NVFP4, against ml_dtypes' rounding and a plain matmul of the values."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.hardware.block_formats import BLOCK_FORMATS

from ..support.ptxas import assemble
from .test_kernels import ARCH, on_blackwell, thorough


def matrix(rows, columns):
    """Its blocks have many different scales."""
    rng = np.random.default_rng(rows)
    sizes = 2.0 ** rng.integers(-4, 4, (rows, -(-columns // 16)))
    return (rng.standard_normal((rows, columns)) * sizes.repeat(16, axis=1)[:, :columns]).astype(np.float32)


def quantised(x, name):
    """The packed codes, the scales, and the values that they stand for."""
    format = BLOCK_FORMATS[name]
    element, scale = getattr(ml_dtypes, format.element), getattr(ml_dtypes, format.scale)
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % format.block)]).reshape(len(x), -1, format.block)
    top, info = np.abs(blocks).max(axis=2, keepdims=True), ml_dtypes.finfo(element)
    with np.errstate(all="ignore"):
        power = 2 ** np.maximum(np.floor(np.log2(top.astype("f8"))) - (info.maxexp - 1), -127)
        scales = (np.minimum(top / np.float32(6), 448) if name == "nvfp4" else power).astype(scale)
        ratios = np.where(scales.astype("f4") == 0, 0, blocks / scales.astype("f4"))
    elements = ratios.clip(-float(info.max), float(info.max)).astype(element)
    bits = np.unpackbits(elements.view(np.uint8)[..., None], axis=-1, bitorder="little")[..., : info.bits]
    groups = np.packbits(bits.reshape(len(x), -1, 16 * info.bits), axis=-1, bitorder="little")
    codes = np.pad(groups, [(0, 0), (0, 0), (0, 4 * (info.bits == 6))]).reshape(len(x), -1)
    values = elements.astype("f8") * scales.astype("f8")
    return codes, scales[..., 0].view(np.uint8), values.reshape(len(x), -1)


def formats(*quick):
    return [name if name in quick else pytest.param(name, marks=thorough) for name in BLOCK_FORMATS]


@pytest.mark.parametrize("name", formats("mxfp6", "nvfp4"))
def test_quantising_rounds_as_ml_dtypes_does(name):
    x = matrix(130, 72)
    x[0], x[1], x[2], x[3, :32] = 0, x[1] * 1e-38, x[2] * 1e30, np.arange(-16, 16) / 4  # Ties too.
    for found, expected in zip(kernels.quantize_blocks(x, name), quantised(x, name)):
        np.testing.assert_array_equal(found, expected)
    x[5, 0], x[6, 0] = np.nan, -np.inf
    scales = kernels.quantize_blocks(x, name)[1].view(getattr(ml_dtypes, BLOCK_FORMATS[name].scale))
    assert np.argwhere(np.isnan(scales.astype("f4"))).tolist() == [[5, 0], [6, 0]]


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (("nvfp4", "nvfp4"), 264),
        pytest.param(("mxfp8", "mxfp6_e3m2"), 40, marks=thorough),
        *(pytest.param((name, name), n, marks=thorough) for name in BLOCK_FORMATS for n in (128, 256)),
    ],
)
def test_a_matmul_is_that_of_the_values(names, columns):
    (a, a_scale, left), (b, b_scale, right) = map(quantised, (matrix(136, 288), matrix(columns, 288)), names)
    arguments = a, b.T, kernels.lay_out_scales(a_scale), b_scale.T
    program = kernels.scaled_matmul.compile(*arguments, np.float32, format=names, arch=ARCH, blocks=2)
    for level in ("tile", "async", "ptx"):
        error = np.abs(program.interpret(*arguments, level=level) - left @ right.T)
        assert (error <= 1e-6 * (np.abs(left) @ np.abs(right).T)).all()
    product = program.launches(*arguments)[-1].ptx
    assert "tcgen05.cp.cta_group::2" in product and ".block_scale" in product
    assemble(product)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"arch": "sm_90a"}, wl.CompileError, "sm_90a has no block-scaled MMA; compile for sm_100a"),
        ({"format": "fp4"}, wl.ArgumentError, "choose from mxfp8"),
        ({"format": ("mxfp4", "mxfp8")}, wl.ArgumentError, "only 8- and 6-bit formats mix"),
        ({"format": "nvfp4"}, wl.ArgumentError, r"`a_scale` has the shape \(8, 2\); give \(8, 4\)"),
        ({"a": np.zeros((8, 32), np.float32)}, wl.ArgumentError, "give a matrix of uint8"),
        ({"tile": (64, 128)}, wl.ArgumentError, "take 128 rows"),
    ],
)
def test_mistakes(change, error, message):
    codes, scales, _ = quantised(matrix(8, 64), "mxfp4")
    arguments = {"a": codes, "b": codes.T, "a_scale": scales, "b_scale": scales.T}
    with pytest.raises(error, match=message):
        kernels.scaled_matmul(**arguments | {"format": "mxfp4", "arch": ARCH} | change)


def test_dequantised_values_can_only_be_multiplied():
    @wl.kernel
    def widen(codes, atoms, out):
        for i in wl.grid(1):
            values = wl.dequantize(codes.load((i, 0), (128, 32)), [atoms.load((0, 0), (32, 16))], "nvfp4")
            out.store((0, 0), values)

    with pytest.raises(wl.CompileError, match=r"test_block_scaled.py:\d+.*can only be multiplied"):
        widen(np.zeros((128, 32), np.uint8), np.zeros((32, 16), np.uint8), np.zeros((128, 64)), arch=ARCH)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_quantising_on_the_gpu(name):
    import cupy

    x = matrix(300, 200)
    for found, expected in zip(kernels.quantize_blocks(cupy.asarray(x), name), quantised(x, name)):
        np.testing.assert_array_equal(found.get(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_a_matmul_on_the_card(name):
    (a, a_scale, left), (b, b_scale, right) = (quantised(matrix(rows, 1056), name) for rows in (700, 520))
    a, b, a_scale, b_scale = on_blackwell(a, b, a_scale, b_scale)
    found = kernels.scaled_matmul(a, b.T, a_scale, b_scale.T, np.float32, format=name).get()
    assert (np.abs(found - left @ right.T) <= 1e-5 * (np.abs(left) @ np.abs(right).T)).all()
