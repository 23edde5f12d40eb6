"""Liger-Kernel's ops and flash-linear-attention's, from their installed packages, forward and backward.

CI runs a few of them. `WARPLOOM_THOROUGH=1` runs all, in f32 and bf16, at the `tile` and `ptx` levels.
"""

import os
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton", reason="the extra `triton` is not installed")

from warploom.frontend import triton_backend  # noqa: E402
from warploom.tools.bench.measuring import distance  # noqa: E402
from warploom.tools.bench.triton_libraries import LIGER, LINEAR_ATTENTION, Call, Sizes, built  # noqa: E402

from .references import REFERENCES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

NAMES = [*LIGER, *LINEAR_ATTENTION]
SMALL = Sizes(batch=2, length=5, hidden=48, inner=80, vocabulary=112, heads=4, key_heads=2, head=16)
TWO_CHUNKS = Sizes(batch=1, length=80, heads=1, head=32)
MEDIUM = Sizes(batch=2, length=328, hidden=1024, inner=1408, vocabulary=4000, heads=8, key_heads=2, head=64)

CASES = [(name, "float32", "tile") for name in ("cross entropy", "RoPE", "LayerNorm", "embedding")]
CASES += [("gated linear attention", "bfloat16", "tile"), ("RMSNorm", "bfloat16", "ptx")]
if os.environ.get("WARPLOOM_THOROUGH"):
    CASES = [
        (x, *how) for how in [("float32", "tile"), ("bfloat16", "tile"), ("bfloat16", "ptx")] for x in NAMES
    ]

# The error allowed against f64, relative to a result's size. `tl.dot` keeps only 10 bits of an f32.
TOLERANCES = {"float32": 1e-4, "bfloat16": 4 * 2.0**-7}
TF32 = 4 * 2.0**-10
USE_DOT = {"mixture of experts", "neighbourhood attention", "mHC coefficients", "MLP", *LINEAR_ATTENTION}


def require_library(name):
    package = "liger_kernel" if name in LIGER else "fla"
    pytest.importorskip(package, reason=f"{package} is not installed")


def sizes_for(name, sizes, dtype):
    return (TWO_CHUNKS if name in LINEAR_ATTENTION and sizes is SMALL else sizes)._replace(
        dtype=getattr(torch, dtype)
    )


def in_f64(x):
    is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
    return x.detach().double().requires_grad_(x.requires_grad) if is_float else x


@pytest.fixture
def pretending(request, monkeypatch):
    """Two of Liger's ops ask for a GPU in their Python."""
    name = request.getfixturevalue("name")
    require_library(name)
    if name == "DyT":
        monkeypatch.setattr("liger_kernel.ops.dyt.infer_device", lambda: "cuda")
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=3)
        )
    if name == "MLP":
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
        monkeypatch.setattr("warploom.runtime.arrays.gpu_of", lambda _: None)
        monkeypatch.setattr("warploom.frontend.compile.gpu_of", lambda _: None)


@pytest.mark.parametrize(("name", "dtype", "level"), CASES)
def test_an_op_agrees_with_pytorch(name, dtype, level, pretending):
    sizes, cotangents = sizes_for(name, SMALL, dtype), []
    with triton_backend.enabled(level):
        arguments = [*map(in_f64, built(name, sizes, "cpu").arguments)]
        expected = Call(REFERENCES[name], arguments).step(cotangents)
        got = built(name, sizes, "cpu").step([x.to(sizes.dtype) for x in cotangents])
    tolerance = max(TOLERANCES[dtype], TF32 * (name in USE_DOT))
    errors = [distance(x.to(y.dtype), y) for x, y in zip(got, expected, strict=True)]
    assert max(errors) <= tolerance, errors


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_an_op_agrees_with_triton_and_nothing_falls_back(name):
    require_library(name)
    sizes, cotangents = sizes_for(name, MEDIUM, "bfloat16"), []
    built(name, sizes, "cuda").step(cotangents)
    cotangents = [torch.randn_like(x) for x in cotangents]  # The step may have overwritten them.
    expected = built(name, sizes, "cuda").step([x.clone() for x in cotangents])
    triton_backend.fallbacks(clear=True)
    with triton_backend.enabled():
        got = built(name, sizes, "cuda").step(cotangents)
    assert triton_backend.fallbacks() == []
    errors = [distance(x, y) for x, y in zip(got, expected, strict=True)]
    assert max(errors) <= TOLERANCES["bfloat16"], errors
