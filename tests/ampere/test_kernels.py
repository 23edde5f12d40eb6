"""The same programs on the targets that multiply with `mma.sync`. Any later card runs sm_80 code."""

import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import warploom as wl
from warploom import kernels

from ..support import corpus
from ..support.kernels import assert_agree, interpret_everywhere, run_on_gpu
from ..support.matmuls import THOROUGH
from ..support.ptxas import assemble
from ..support.strided import from_gpu, to_gpu

TARGETS = ("sm_80", "sm_86", "sm_89", "sm_120a")
EXAMPLES = Path(__file__).parents[2] / "examples"


def integers(*shape, dtype=bfloat16):
    """Sums of these are exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def normal(*shape, dtype=bfloat16):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def product(dtype, m=70, k=136, n=72, turned=False, **keywords):
    b = integers(n, k, dtype=dtype).T if turned else integers(k, n, dtype=dtype)
    total = np.int32 if dtype == np.int8 else np.float32
    return kernels.matmul, (integers(m, k, dtype=dtype), b), {"out_dtype": total, **keywords}


def int4(dtype, m=70, n=80, turned=True, **keywords):
    a, b = np.split(np.random.default_rng(0).integers(0, 256, (m + n, 144)).astype(dtype), [m])
    return kernels.matmul, (a, b.T if turned else b.T.copy()), {"int4": True, **keywords}


def sparse(dtype, tile):
    parts = kernels.compress(kernels.prune(integers(70, 256, dtype=dtype)))
    return kernels.sparse_matmul, (*parts, integers(256, 72, dtype=dtype)), {"tile": tile}


def attention(dim, queries=130, **keywords):
    k = normal(1, 1, 150, dim)
    return kernels.attention, (normal(1, 2, queries, dim), k, -k), keywords


def convolution():
    x, weight = integers(1, 9, 9, 64).transpose(0, 3, 1, 2), integers(64, 3, 3, 64).transpose(0, 3, 1, 2)
    return kernels.conv2d, (x, weight), {"padding": 1}


def grouped():
    offsets = np.array([0, 70, 70, 100], np.int32)
    return kernels.grouped_matmul, (integers(100, 136), integers(3, 136, 72), offsets), {}


# Each gives a shipped kernel, its arrays and its keywords.
CASES = {
    "bf16": lambda: product(bfloat16, 130, 200, 136, tile=(128, 128, 64)),
    "f16 turned": lambda: product(np.float16, turned=True, tile=(64, 64, 32), stages=3),
    "one stage": lambda: product(bfloat16, tile=(64, 64, 64), stages=1, blocks=1),
    "no depth": lambda: product(bfloat16, k=0),
    "odd rows": lambda: product(bfloat16, 67, 131, 65),
    "odd tile": lambda: product(bfloat16, tile=(192, 40, 48)),
    "two warps": lambda: product(bfloat16, tile=(64, 64, 32), warps=2),
    "wide tile": lambda: product(bfloat16, 130, 200, 264, tile=(128, 256, 32)),
    "tf32": lambda: product(np.float32, turned=True, tf32=True),
    "tf32 across": lambda: product(np.float32, tf32=True),
    "int8": lambda: product(np.int8, k=272, turned=True),
    "int8 across": lambda: product(np.int8, k=272, n=80),
    "int4": lambda: int4(np.int8),
    "uint4 across": lambda: int4(np.uint8, turned=False),
    "fp8": lambda: product(float8_e4m3fn, k=272, turned=True),
    "2:4": lambda: sparse(bfloat16, (64, 64, 64)),
    "2:4 shallow": lambda: sparse(np.float16, (64, 64, 32)),
    "2:4 int8": lambda: sparse(np.int8, (64, 64, 128)),
    "attention": lambda: attention(128, causal=True),
    **{f"attention {dim}": lambda dim=dim: attention(dim) for dim in (64, 96, 192, 256)},
    "decoding": lambda: attention(128, queries=1),
    "dropout": lambda: attention(128, dropout=0.1, seed=1),
    "convolution": convolution,
    "grouped": grouped,
    "quantized": lambda: (
        kernels.quantized_matmul,
        (normal(8, 256), *kernels.quantize(normal(256, 128))),
        {},
    ),
    "wide softmax": lambda: (kernels.softmax, (normal(2, 70000),), {}),
    "wide norm": lambda: (kernels.layer_norm, (normal(2, 70000), normal(70000), normal(70000)), {}),
    "add": lambda: (kernels.add, (normal(3, 1000), -normal(3, 1000) * 3), {}),
}
SAMPLE = [("bf16", "sm_80"), ("attention", "sm_86"), ("fp8", "sm_89"), ("2:4", "sm_120a"), ("add", "sm_80")]
EVERY = [(name, arch) for name in CASES for arch in TARGETS if name != "fp8" or arch in ("sm_89", "sm_120a")]


@pytest.mark.parametrize(("name", "arch"), EVERY if THOROUGH else SAMPLE)
def test_library_kernels_assemble_and_agree_with_the_tile_level(name, arch):
    kernel, arrays, keywords = CASES[name]()
    program = kernel.compile(*arrays, arch=arch, **keywords)
    assert f".target {arch}\n" in program.ptx
    assert ("mma.s" in program.ptx) == (kernel not in (kernels.softmax, kernels.layer_norm, kernels.add))
    assert ("mma.sp" in program.ptx) == (kernel is kernels.sparse_matmul)
    assemble(program.ptx)
    interpret_everywhere(program, arrays)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_library_kernels_on_the_gpu(name):
    kernel, arrays, keywords = CASES[name]()
    keywords["arch"] = "sm_89" if name == "fp8" else "sm_80"
    expected = kernel.compile(*arrays, **keywords).interpret(*arrays, level="tile")
    assert_agree(run_on_gpu(kernel, *arrays, **keywords), expected, name)


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        (np.int8, {"tile": (64, 64, 64)}),
        (np.uint8, {"m": 8, "tile": (8, 64, 32)}),
        (np.int8, {"tile": (40, 20, 16), "split": 2}),
    ],
    ids=["plain", "swapped", "padded and split"],
)
def test_int4_matmuls(dtype, keywords):
    kernel, (a, b), keywords = int4(dtype, **keywords)
    lowest = -8 if dtype == np.int8 else 0
    halves = [[(x.astype(int) // place - lowest) % 16 + lowest for x in (a, b)] for place in (1, 16)]
    program = kernel.compile(a, b, arch="sm_89", **keywords)
    assert "mma.sync.aligned.m16n8k64" in program.ptx
    assemble(program.ptx)
    for level in ("tile", "async", "ptx"):
        np.testing.assert_array_equal(program.interpret(a, b, level=level), sum(x @ y for x, y in halves))


def check_corpus(name, inputs, results):
    corpus.check(name, inputs, results if isinstance(results, tuple) else [results])


@pytest.mark.parametrize("arch", TARGETS if THOROUGH else ["sm_86"])
@pytest.mark.parametrize("name", corpus.NAMES if THOROUGH else ["addmm_f16"])
def test_the_corpus(name, arch):
    program = wl.compile(corpus.path_of(name), arch=arch)
    assemble(program.ptx)
    for level in ("async", "ptx"):
        inputs = corpus.inputs_of(name)
        check_corpus(name, inputs, program.interpret(*inputs, level=level))


@pytest.mark.gpu
@pytest.mark.parametrize("name", corpus.NAMES)
def test_the_corpus_on_the_gpu(name):
    inputs, program = corpus.inputs_of(name), wl.compile(corpus.path_of(name), arch="sm_80")
    results = run_on_gpu(lambda *arrays: program(*arrays), *inputs)
    check_corpus(name, inputs, results)


@pytest.mark.gpu
def test_a_ring_that_goes_round_many_times():
    a, b = integers(1000, 4104), integers(4104, 2056)
    result = kernels.matmul(to_gpu(a), to_gpu(b), np.float32, arch="sm_80")
    np.testing.assert_array_equal(from_gpu(result), a.astype("f4") @ b.astype("f4"))


def test_chained_matmuls_in_a_branch_load_ahead():
    program = wl.compile(EXAMPLES / "chained.mlir", arch="sm_80")
    text = program.ir("async")
    assert "async_copy.fetch" in text and not re.search(
        r"warp\.role|mbarrier|channel\.|does not run ahead", text
    )
    arrays = [integers(512, 128), integers(128, 384), integers(384, 128), 384]
    interpret_everywhere(program, arrays, ("tile", "async"))
