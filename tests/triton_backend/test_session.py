"""`enabled()`: what it reports, what it leaves to Triton, its autotuning, and its launches on a GPU."""

import ctypes
import inspect
import re
import threading

import numpy as np
import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", reason="the extra `triton` is not installed")
tl = triton.language

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from warploom.errors import ArgumentError, CheckError, CompileError, RaceError  # noqa: E402
from warploom.frontend import triton_backend  # noqa: E402
from warploom.frontend.triton_backend import launching  # noqa: E402
from warploom.runtime import arrays, device  # noqa: E402

from ..support.fake_gpu import FakeGpu  # noqa: E402


def line_of(kernel, text):
    """A pattern for the place in this file where the kernel has that text."""
    lines, first = inspect.getsourcelines(kernel.fn)
    return rf"{re.escape(__file__)}:{first + next(n for n, line in enumerate(lines) if text in line)}:\d+"


@triton.jit
def _scale(x, out, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < count)
    tl.store(out + at, values * factor, mask=at < count)


@triton.jit
def _racing(x, out):
    tl.store(out, tl.sum(tl.load(x + tl.program_id(0) * 4 + tl.arange(0, 4))))


@triton.jit
def _assembly(x):
    tl.store(x, tl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1))


@pytest.mark.parametrize(
    ("level", "debug"), [("tile", False), ("async", False), ("ptx", False), ("ptx", True)]
)
def test_an_access_outside_the_storage_is_reported_at_its_line(level, debug):
    with triton_backend.enabled(level):
        for access, x, out in [("tl.load", 48, 0), ("tl.store", 64, 16)]:
            with pytest.raises(CheckError, match=line_of(_scale, access)) as caught:
                _scale[(2,)](torch.ones(x), torch.ones(64)[out:], 2.0, 64, BLOCK=32, debug=debug)
            caught.match("out.of.bounds|keep it inside")


def test_only_debug_makes_a_gpu_check_accesses():
    with triton_backend.enabled():
        for debug in (False, True):
            launch = _scale[(2,)](torch.ones(64), torch.ones(64), 2.0, 64, BLOCK=32, debug=debug)
            assert ("trap" in launch.asm["ptx"]) == debug


@pytest.mark.parametrize("level", ["tile", "ptx"])
def test_a_race_between_blocks_is_reported_at_its_line(level):
    with triton_backend.enabled(level), pytest.raises(RaceError, match=line_of(_racing, "tl.store")):
        _racing[(2,)](torch.arange(8.0), torch.ones(1))


@triton.jit
def _talking(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print("{} seen", values)
    tl.device_assert(values < 9, "too large")


def test_printing_and_assertions(capsys):
    with triton_backend.enabled():
        _talking[(1,)](torch.tensor([3, 10]))  # As in Triton, only `debug` turns assertions on.
        assert capsys.readouterr().out.splitlines() == [f"pid (0, 0, 0) {{ }} seen: {x}" for x in (3, 10)]
        with pytest.raises(CheckError, match=line_of(_talking, "device_assert") + ".*too large"):
            _talking[(1,)](torch.tensor([3, 10]), debug=True)


@triton.jit
def _integer_sums(x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(x + tl.arange(0, 4), tl.cumsum(values) + tl.sum(values))


def test_integers_are_summed_with_debug():
    with triton_backend.enabled():
        _integer_sums[(1,)](x := torch.arange(4, dtype=torch.int32), debug=True)
    assert x.tolist() == [6, 7, 9, 12]


def test_what_cannot_be_compiled_is_named_with_its_line():
    with (
        triton_backend.enabled(),
        pytest.raises(CompileError, match=line_of(_assembly, "asm") + ".*inline assembly"),
    ):
        _assembly[(1,)](torch.ones(1))


def test_bad_options_grids_and_tensors_are_refused():
    for options, message in [({"level": "graph"}, "choose from tile"), ({"warp": 4}, "no option `warp`")]:
        with pytest.raises(CompileError, match=message), triton_backend.enabled(**options):
            pass
    with triton_backend.enabled():
        with pytest.raises(ArgumentError, match="one to three whole numbers"):
            _racing[(1.5,)](torch.ones(4), torch.ones(1))
        with pytest.raises(ArgumentError, match="`x` has no memory"):
            _racing[(1,)](torch.ones(4, device="meta"), torch.ones(1))
        _racing[(0,)](torch.ones(0), torch.ones(0))


def test_an_unsupported_release_of_triton_is_named(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.1.0")
    monkeypatch.delattr(triton.runtime.JITFunction, "_pack_args")
    with (
        triton_backend.enabled(),
        pytest.raises(CompileError, match=r"Triton 3\.1\.0.*install Triton 3\.6"),
    ):
        triton.jit(_racing.fn)[(1,)](torch.ones(4), torch.ones(1))


def test_triton_is_left_as_it_was_and_other_threads_are_included():
    def state():
        return (
            triton.runtime.JITFunction.run,
            triton.runtime.Autotuner.run,
            type(triton.runtime.driver._active),
        )

    if torch.cuda.is_available():
        _ = triton.runtime.driver.active
    before, out = state(), torch.zeros(1)
    with pytest.raises(ZeroDivisionError), triton_backend.enabled():
        with triton_backend.enabled(exact=True):
            pass
        (thread := threading.Thread(target=_racing[(1,)], args=(torch.ones(4), out))).start()
        thread.join()
        raise ZeroDivisionError
    assert out.item() == 4 and state() == before


def tuned(**options):
    @triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 32, 64)], key=["count"], **options)
    @triton.heuristics({"EVEN": lambda named: named["count"] % named["BLOCK"] == 0})
    @triton.jit
    def increment(x, count, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(BLOCK > 8)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, None if EVEN else at < count) + 1, None if EVEN else at < count)

    return increment


def test_on_a_cpu_the_autotuner_takes_the_first_configuration_that_compiles():
    kernel, x = tuned(), torch.zeros(40)
    with triton_backend.enabled():
        launch = kernel[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, 40)
    assert (x == 1).all() and kernel.best_config.kwargs == {"BLOCK": 32} and not kernel.cache
    assert "tt.func" in launch.asm["ttir"] and "tile.grid" in launch.asm["tile"]


@pytest.fixture
def gpu(monkeypatch):
    """A fake GPU, on which every tensor is taken to be. `gpu.tensor` lets it see one's memory."""
    monkeypatch.setattr(arrays, "gpu_of", lambda x: 0 if isinstance(x, torch.Tensor) else None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    with FakeGpu().installed(monkeypatch) as gpu, device.device(0).current():

        def tensor(x):
            gpu.objects.append(x)
            gpu.memory.append(np.ctypeslib.as_array((ctypes.c_uint8 * x.nbytes).from_address(x.data_ptr())))
            return x

        gpu.tensor = tensor
        yield gpu


def test_launches_on_a_gpu_follow_their_arguments(gpu):
    x, y, z = (gpu.tensor(torch.arange(64.0)) for _ in range(3))
    x.requires_grad_()
    launches = [
        (x, y, 2.0, 64),
        (x, y, 2.0, 64),
        (y, z, 3.0, 64),
        (z, z, -1.0, 64),
        (x[32:], y[16:], 5.0, 16),
    ]
    with triton_backend.enabled():
        for source, target, factor, count in launches * 4:  # Later rounds take quicker paths.
            expected, version = source.detach()[:count] * factor, target._version
            launch = _scale[(2,)](source, target, factor, count, BLOCK=32)
            assert torch.equal(target[:count], expected) and target._version == version
    assert len(gpu.launched) == 4 * len(launches) and "ld.global" in launch.asm["ptx"]


@triton.jit
def _fill(out, value, step=3):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(out + at, (value + at * step).to(tl.int64) // 16)


def test_a_shortcut_takes_only_the_launches_that_triton_would_specialise_alike(gpu, monkeypatch):
    pool, steps = gpu.tensor(torch.zeros(64, dtype=torch.int64)), 3 * torch.arange(32)
    find, found = launching.TritonLauncher._find, []
    monkeypatch.setattr(launching.TritonLauncher, "_find", lambda *x: found.append(x) or find(*x))
    with triton_backend.enabled():
        for start, value in [(2, 32), (2, 33), (2, 1), (1, 32), (2, 2**32), (2, 2**31 - 80)]:
            for more in range(4):
                found.clear()
                out, number = pool[start + 2 * more :], value + 16 * more * (value > 1)
                _fill[(1,)](out, number)
                sums = (number + steps).to(torch.int32 if number < 2**31 else torch.int64)
                assert torch.equal(out[:32], sums.long().div(16, rounding_mode="trunc"))
            assert not found


def test_a_shortcut_takes_new_sizes(gpu, monkeypatch):
    find, found = launching.TritonLauncher._find, []
    monkeypatch.setattr(launching.TritonLauncher, "_find", lambda *x: found.append(x) or find(*x))
    with triton_backend.enabled():
        for count in [*range(32, 160, 16), *range(33, 160, 16), 20, 32, 0]:
            x, y = gpu.tensor(torch.arange(float(count))), gpu.tensor(torch.zeros(count + 4))
            launch = _scale[(triton.cdiv(count, 32),)](x, y[4:], 2.0, count, BLOCK=32)
            assert torch.equal(y[4:], 2 * x) and len(launch.placeholders()[0]) == count
    assert len(found) <= 7


@triton.jit
def _corner(source, shift, target):
    target.store([0, 0], source.load([0, 0]) + shift)


def test_a_shortcut_follows_every_part_of_a_descriptor(gpu, monkeypatch):
    find, found = launching.TritonLauncher._find, []
    monkeypatch.setattr(launching.TritonLauncher, "_find", lambda *x: found.append(x) or find(*x))
    forms = [(n, 8, "zero") for n in (*range(2, 9), 7, 7, 7)] + [(7, 8, "nan"), (7, 4, "nan")] * 4
    with triton_backend.enabled():
        for shift, (rows, block, padding) in enumerate(forms, 2):
            x, y = gpu.tensor(torch.randn(rows, 8)), gpu.tensor(torch.zeros(8, 8))
            source = TensorDescriptor(x, [rows, 8], [8, 1], [block, 8], padding)
            _corner[(1,)](source, float(shift), target=TensorDescriptor.from_tensor(y, [block, 8]))
            padded = torch.cat([x, torch.full((8 - rows, 8), torch.nan if padding == "nan" else 0.0)])
            torch.testing.assert_close(y[:block], padded[:block] + shift, equal_nan=True)
            assert not y[block:].any()
    assert len(found) <= 9


def test_on_a_gpu_triton_runs_what_cannot_be_compiled(gpu, monkeypatch):
    left = []
    monkeypatch.setattr(
        triton.runtime.JITFunction, "run", lambda kernel, *_, grid, **__: left.append((kernel, grid))
    )
    triton_backend.fallbacks(clear=True)
    kernel = triton.jit(_assembly.fn)
    with triton_backend.enabled():
        for _ in range(2):
            kernel[(1,)](gpu.tensor(torch.ones(1)))
    (fallback,) = triton_backend.fallbacks(clear=True)
    assert fallback.kernel == "_assembly" and re.match(line_of(_assembly, "asm"), fallback.reason)
    assert left == [(kernel, (1,))] * 2 and not gpu.launched and not triton_backend.fallbacks()


def test_on_a_gpu_the_autotuner_times_each_configuration(gpu):
    def by_blocks(launch, quantiles):
        launch()
        return [gpu.launched[-1].blocks] * len(quantiles)

    kernel, x = tuned(do_bench=by_blocks, restore_value=["x"]), gpu.tensor(torch.zeros(64))
    with triton_backend.enabled():
        kernel[lambda meta: (64 // meta["BLOCK"],)](x, 64)
        assert (x == 1).all() and kernel.best_config.kwargs == {"BLOCK": 64} and not kernel.cache
        before = len(gpu.launched)
        kernel[lambda meta: (64 // meta["BLOCK"],)](x, 64)
        kernel.configs = [config for config in kernel.configs if config.kwargs == {"BLOCK": 32}]
        kernel[lambda meta: (64 // meta["BLOCK"],)](x, 64)
    assert (x == 3).all() and [launch.blocks for launch in gpu.launched[before:]] == [1, 2]


@pytest.mark.gpu
def test_inline_assembly_runs_on_a_real_gpu():
    x = torch.ones(1, device="cuda")
    triton_backend.fallbacks(clear=True)
    with triton_backend.enabled():
        _assembly[(1,)](x)
    assert x.item() == -1 and [each.kernel for each in triton_backend.fallbacks(clear=True)] == ["_assembly"]


@triton.jit
def _times(x, FACTOR: tl.constexpr):
    tl.store(x, tl.load(x) * FACTOR)


def test_equal_constants_of_different_types_have_their_own_kernels():
    x = torch.tensor([2**24 + 1], dtype=torch.int32)
    with triton_backend.enabled():
        for factor, expected in [(1, 2**24 + 1), (1.0, 2**24)]:
            _times[(1,)](x, factor)
            assert x.item() == expected
