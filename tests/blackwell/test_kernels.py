"""The same programs, compiled for sm_100a: they assemble with no spills, and the checked levels run them."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.runtime.device import card_architecture

from ..support import corpus
from ..support.fake_gpu import FakeGpu
from ..support.ptxas import assemble

ARCH = "sm_100a"
EXAMPLES = Path(__file__).parents[2] / "examples"
thorough = pytest.mark.skipif(not os.environ.get("WARPLOOM_THOROUGH"), reason="needs WARPLOOM_THOROUGH=1")


def integers(*shape, dtype=ml_dtypes.bfloat16):
    """Sums of these are exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def on_blackwell(*arrays):
    if card_architecture() != ARCH:
        pytest.skip(f"needs an {ARCH} card")
    import cupy

    return map(cupy.asarray, arrays)


def assert_multiplies(a, b, **options):
    total = np.int32 if a.dtype == np.int8 else np.float32
    program = kernels.matmul.compile(a, b, total, arch=ARCH, **options)
    for level in ("async", "ptx"):
        np.testing.assert_array_equal(program.interpret(a, b, level=level), a.astype(total) @ b.astype(total))
    return program


def test_a_large_matmul_runs_in_pairs_with_three_roles_and_two_accumulators():
    a, b = integers(380, 136), integers(136, 264)  # Several tiles for each block, and a spare block.
    program = assert_multiplies(a, b, tile=(128, 256, 64), blocks=2)
    (launch,) = program.launches(a, b)
    assert "tcgen05.mma.cta_group::2" in launch.ptx and "wgmma" not in program.ptx
    assert 'warp.role "multiply"' in program.ir("async") and 'mma.alloc "sum" slots 2' in program.ir("async")
    assemble(program.ptx)
    # With no step along K, the accumulators in tensor memory are never written.
    assert not program.interpret(a[:, :0], b[:0], level="ptx").any()
    # Rows that TMA cannot move take the other variant.
    a, b = integers(130, 67), integers(67, 131)
    np.testing.assert_array_equal(program.interpret(a, b, level="ptx"), a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize(("columns", "cluster"), [(32, 2), pytest.param(24, 1, marks=thorough)])
def test_running_clusters_cancel_the_others(columns, cluster):
    a, b = integers(7 * 256, 24), integers(24, columns)
    program = assert_multiplies(a, b, tile=(128, columns, 16), cluster=cluster)
    (launch,) = program.launches(a, b)
    assert "clusterlaunchcontrol.try_cancel" in launch.ptx and launch.grid[0] >= 14
    assemble(launch.ptx)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": 4},
        pytest.param({"cluster": 4, "blocks": 8}, marks=thorough),
        pytest.param({"cluster": 8}, marks=thorough),
    ],
)
def test_a_larger_cluster_falls_back_to_pairs(options):
    # Clusters of both sizes run, and both cancel others. The last has spare blocks.
    a, b = integers(21 * 128, 72), integers(128, 72).T
    program = assert_multiplies(a, b, tile=(128, 128, 32), stages=2, **options)
    text = program.ir("async")
    assert f"cluster {options['cluster']} fallback 2" in text
    assert wl.compile(text).ir("async") == text
    (launch,) = program.launches(a, b)
    assert "multicast::cluster.cta_group::2" in launch.ptx and "reqnctapercluster" not in launch.ptx
    assemble(launch.ptx)
    assert "falls back" in program.explain(a, b).html()


def test_a_launch_gives_the_driver_both_sizes_of_cluster(monkeypatch, tmp_path):
    a, b = integers(1024, 16, dtype=np.float16), integers(16, 32, dtype=np.float16)
    kernels.matmul.compile(a, b, tile=(128, 32, 16), cluster=4, arch=ARCH).save(tmp_path / "product.wl")
    with FakeGpu(capability=(10, 0)).installed(monkeypatch):
        import cupy

        found = wl.load(tmp_path / "product.wl")(cupy.asarray(a), cupy.asarray(b)).get()
    np.testing.assert_array_equal(found, a @ b)


@wl.kernel
def stages(a, b, repeats, out, COMPUTED: wl.Const):
    """A nest of loops, and then another loop, add to one accumulator."""
    for i in wl.grid(a.shape[0], step=128):
        total = wl.zeros((128, 16), wl.f32)
        for _ in range(repeats):
            for k in range(0, a.shape[1], 16):
                total += a.load((i, k), (128, 16)) @ b.load((k, 0), (16, 16))
        if COMPUTED:
            for k in range(0, a.shape[1], 16):
                total += (a.load((i, k), (128, 16)) * 2) @ b.load((k, 0), (16, 16))
        out.store((i, 0), total)


@pytest.mark.parametrize("computed", [False, True])
def test_an_accumulator_stays_in_tensor_memory_through_nested_and_later_loops(computed):
    a, b, out = integers(256, 48), integers(48, 16), np.zeros((256, 16), np.float32)
    program = stages.compile(a, b, 2, out, COMPUTED=computed, arch=ARCH, blocks=1)
    assert ('warp.role "multiply"' in program.ir("async")) != computed
    for repeats in (2, 0):
        program.interpret(a, b, repeats, out, level="ptx")
        np.testing.assert_array_equal(out, (repeats + 2 * computed) * (a.astype("f4") @ b.astype("f4")))


@thorough
def test_pairs_and_dynamic_scheduling_are_the_default_for_a_large_matmul():
    a = np.zeros((4096, 4096), ml_dtypes.bfloat16)
    (launch,) = kernels.matmul.compile(a, a, arch=ARCH).launches(a, a)
    assert "tcgen05.mma.cta_group::2" in launch.ptx and "try_cancel" in launch.ptx


@pytest.mark.parametrize(
    ("tile", "options"),
    [
        ((64, 40, 32), {}),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ((64, 512, 64), {}),
                ((128, 8, 16), {}),
                ((128, 128, 64), {"warps": 4}),
                ((128, 176, 64), {}),
                ((128, 192, 64), {"stages": 1}),
                ((128, 256, 64), {"cluster": 4}),
                ((128, 256, 64), {"warps": 16}),
                ((192, 192, 64), {}),
                ((256, 128, 64), {}),
                ((256, 128, 64), {"warps": 16}),
            ]
        ),
    ],
)
@pytest.mark.parametrize("flipped", [True, pytest.param(False, marks=thorough)])
def test_other_tiles(tile, options, flipped):
    m, n, k = 2 * tile[0] + 8, tile[1] + 8, 2 * tile[2] + 8
    a, b = (integers(k, m).T, integers(n, k).T) if flipped else (integers(m, k), integers(k, n))
    assert_multiplies(a, b, tile=tile, blocks=options.get("cluster", 2), **options)


@thorough
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e5m2, np.float32])
def test_other_dtypes(dtype):
    a, b = integers(128, 160, dtype=dtype), integers(160, 48, dtype=dtype)
    program = assert_multiplies(a, b, tile=(128, 24, 64), tf32=True, blocks=1)
    assert "tcgen05.mma" in program.ptx


@pytest.mark.parametrize(
    ("dim", "queries"),
    [(64, 128), *(pytest.param(*x, marks=thorough) for x in [(128, 300), (256, 200), (128, 1)])],
)
def test_attention(dim, queries):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, n, dim)).astype(np.float16) for n in (queries, 400, 400))
    program = kernels.attention.compile(q, k, v, causal=True, arch=ARCH)
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / dim**0.5
    weights = np.exp(scores) * np.tri(queries, 400, 400 - queries)
    expected = weights / weights.sum(axis=3, keepdims=True) @ v.astype("f8")
    np.testing.assert_allclose(program.interpret(q, k, v, level="ptx"), expected, atol=2e-3)
    assemble(program.launches(q, k, v)[0].ptx)


@thorough
@pytest.mark.parametrize("name", corpus.NAMES)
def test_the_corpus(name):
    program, inputs = wl.compile(corpus.path_of(name), arch=ARCH), corpus.inputs_of(name)
    results = program.interpret(*inputs, level="ptx")
    corpus.check(name, inputs, results if isinstance(results, tuple) else [results])
    assemble(program.ptx)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"blocks": 8}, {"cluster": 1}, {"cluster": 4}, {"tile": (64, 128, 64)}]
)
def test_each_schedule_on_the_card(options):
    a, b = integers(4000, 520, dtype=np.float16), integers(520, 4104, dtype=np.float16)
    found = kernels.matmul(*on_blackwell(a, b), np.float32, **options)
    np.testing.assert_array_equal(found.get(), a.astype("f4") @ b.astype("f4"))


def test_the_async_level_is_taken_back_and_only_by_its_own_target():
    text = wl.compile(EXAMPLES / "matmul.mlir", arch=ARCH, tile=(128, 128, 64)).ir("async")
    assert wl.compile(text).ir("async") == text
    with pytest.raises(wl.CompileError, match=r"sm_90a has no tcgen05; compile for sm_100a"):
        wl.compile(text, arch="sm_90a")
    with pytest.raises(wl.CompileError, match=r"sm_100a has no wgmma; compile for sm_90a"):
        wl.compile(EXAMPLES / "async_matmul.mlir", arch=ARCH)
