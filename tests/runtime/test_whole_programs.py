"""Programs that the whole compiler made, through the runtime's GPU path."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl

from ..support.fake_gpu import FakeGpu

MATMUL = """
func.func @matmul(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %c: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<?x?xf16>, tensor<?x?xf16>)
                     outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
  func.return %d : tensor<?x?xf32>
}"""


@wl.kernel
def successor(x, y):
    for i in wl.grid(x.shape[0], step=128):
        y.store((i,), x.load((i,), (128,)) + 1)


@wl.kernel
def pick(table, indices, out):
    for i in wl.grid(indices.shape[0], step=32):
        out.store((i,), table.gather((indices.load((i,), (32,)),)))


def test_one_matmul_serves_aligned_unaligned_and_empty_arrays(gpu_library):
    program, random = wl.compile(MATMUL, tile=(64, 64, 64)), np.random.default_rng(0)
    for m, n, k in [(70, 72, 80), (5, 7, 9), (8, 8, 0), (0, 8, 8)]:
        a, b, c = (random.integers(-2, 3, shape).astype("f2") for shape in [(m, k), (k, n), (m, n)])
        arguments = [a, b, c.astype("f4")]
        on_gpu = list(map(gpu_library.put, arguments))
        assert_array_equal(gpu_library.get(program(*on_gpu)), a.astype("f4") @ b + c)
        assert_array_equal(gpu_library.get(on_gpu[2]), c)
        assert [x.name for x in program.launches(*on_gpu)] == [x.name for x in program.launches(*arguments)]


def test_a_kernel_warmed_up_on_one_stream_is_captured_on_another(gpu_library):
    x, y = (gpu_library.put(np.zeros(200, "f4")) for _ in range(2))
    successor(x, y)
    with gpu_library.capture() as replay:
        successor(x, y)
    x[:] = 5
    replay()
    assert_array_equal(gpu_library.get(y), np.full(200, 6))


def test_a_remembered_call_asks_its_grid_function_again(gpu_library):
    @wl.kernel
    def count(x, step, FIRST: wl.Const = 1):
        at = (FIRST + wl.program_id(0),)
        x.store(at, x.load(at, (1,)) + step)

    x = gpu_library.put(np.zeros(5, "i4"))
    for extra in (0, 0, 2, 2, 0):
        count[lambda meta, extra=extra: meta["FIRST"] + meta["step"] + extra](x, step=1)
    assert gpu_library.get(x).tolist() == [0, 5, 5, 2, 2]


def test_a_cached_kernels_failed_check_names_the_source_in_hand(fake_gpu, tmp_path, monkeypatch):
    import cupy

    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    arguments = [np.ones(4, "f4"), np.array([9], "i4"), np.zeros(1, "f4")]
    text = pick.compile(*arguments).ir("tile")
    line = text[: text.rindex("tile.gather")].count("\n") + 1
    for name, blank_lines in [("a.mlir", 0), ("b.mlir", 7)]:
        (tmp_path / name).write_text("\n" * blank_lines + text)
        entries = len(list((tmp_path / "cache").iterdir()))
        wl.compile(tmp_path / name, trap=False)(*map(cupy.asarray, arguments))
        with pytest.raises(wl.CheckError, match=f"{name}:{line + blank_lines}:"):
            wl.synchronize()
    assert len(list((tmp_path / "cache").iterdir())) == entries


@pytest.mark.gpu
def test_addresses_and_strides_past_32_bits():
    torch = pytest.importorskip("torch")
    memory = torch.zeros(3 * 2**31, dtype=torch.uint8, device="cuda")
    successor(memory[:: 2**31], memory[5 :: 2**31])
    assert memory[5 :: 2**31].tolist() == [1, 1, 1] and int(memory[6 :: 2**31].sum()) == 0


def test_a_fake_gpu_leaves_no_prepared_call_for_the_next_driver():
    for gpu in FakeGpu(), FakeGpu():
        with pytest.MonkeyPatch.context() as patch, gpu.installed(patch):
            import cupy

            x, y = (cupy.asarray(np.zeros(200, "f4")) for _ in range(2))
            successor(x, y)
            assert len(gpu.launched) == 1
            assert (y.get() == 1).all()
