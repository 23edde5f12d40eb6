"""A repeated call on torch tensors runs generated code, which notices all that the general path would."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import warploom as wl
from warploom.runtime import shortcut_code
from warploom.runtime.launcher import GpuCall

from .programs import compiled

torch = pytest.importorskip("torch")

OFFSET = 0


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request):
    if request.param == "fake":
        return request.getfixturevalue("fake_torch")
    torch.cuda.synchronize()
    return torch.Tensor.cuda


@pytest.fixture
def general(monkeypatch):
    """Has an item for each call that takes no shortcut."""
    calls, call = [], GpuCall.__call__
    monkeypatch.setattr(GpuCall, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    return calls


def affine(x, y, factor, count: wl.i16, SHIFT: wl.Const = 0):
    for i in wl.grid(count, step=8):
        y.store((i,), (x.load((i,), (8,)) * factor + SHIFT + OFFSET).astype(wl.f32))


def test_addresses_scalars_shapes_and_constants_may_alternate(put, general):
    kernel, x, y = wl.kernel(affine), put(torch.arange(64.0)), put(torch.zeros(64))
    for n, factor in enumerate([1.5, 2.5, -2.0, 0.25, 3.0]):
        for size, count, shift in [(16, 16, 0), (16, 8, 0), (8, 8, 0), (8, 8, 1)]:
            source, target = x[4 * n :][:size], y.zero_()[8 * n :][:size]
            kernel(source, target, factor, count, SHIFT=shift)
            assert torch.equal(target[:count], source[:count] * factor + shift) and not target[count:].any()
    assert len(general) <= 8


def test_what_differs_from_the_form_is_noticed(put, monkeypatch):
    kernel, memory = wl.kernel(affine), put(torch.ones(64))
    x, y = memory[:8], memory[32:40]
    for _ in range(3):
        kernel(x, y, 2.0, 8, SHIFT=1)
    for arguments, keywords, message in [
        ((memory[28:36], y, 2.0, 8), {"SHIFT": 1}, "overlaps"),
        ((y, y, 2.0, 8), {"SHIFT": 1}, "overlaps"),
        ((x._neg_view(), y, 2.0, 8), {"SHIFT": 1}, "negated"),
        ((x, y, 2.0, 2**20), {"SHIFT": 1}, "does not fit"),
        ((x, y, "2", 8), {"SHIFT": 1}, "must be an array"),
        ((x, y, 2.0, 8), {"SHIFTS": 1}, "no parameter"),
    ]:
        with pytest.raises(wl.ArgumentError, match=message):
            kernel(*arguments, **keywords)
    kernel(put(torch.arange(9.0))[1:], y, 2.0, 8, SHIFT=1)
    assert y.tolist() == [3, 5, 7, 9, 11, 13, 15, 17]
    monkeypatch.setitem(globals(), "OFFSET", 10)
    kernel(x, y, 2.0, 8, SHIFT=1)
    assert y.tolist() == [13] * 8


def test_a_reloaded_helper_is_noticed(put, general):
    def helper(x, step=1):
        return x + step

    def reloaded(x, step):
        return x * step

    @wl.kernel
    def update(x):
        for i in wl.grid(1):
            x.store(i, helper(x.load(i, 8)))

    x = put(torch.zeros(8))
    for defaults, code, wanted in [
        ((1,), helper.__code__, 3),
        ((2,), helper.__code__, 9),
        ((2,), reloaded.__code__, 72),
    ]:
        helper.__defaults__, helper.__code__ = defaults, code
        for _ in range(3):
            update(x)
        assert x.tolist() == [wanted] * 8
    assert len(general) <= 3 * 2


def test_scalars_are_rounded_and_combined_as_on_the_cpu(put, general):
    @wl.kernel
    def rates(y, lr, beta: wl.f32, step, small: wl.i8):
        results = lr / (1 - 0.9**step), lr * wl.full((), 1, wl.f32), beta, small
        for _ in wl.grid(1):
            for n in wl.static_range(4):
                y.store(n, wl.full((1,), results[n], wl.f64))

    y, seen = put(torch.zeros(4, dtype=torch.float64)), []
    calls = [(0.1, 0.9, 1, 1), (0.1, 0.9, 2, 1), (0.1, 0.9, 2, 1), (0.0, 1e300, 3, -7), (-0.0, -1e300, 3, -7)]
    for scalars in [*calls, (1e300, 0.1, 0, 127)]:
        rates(y, *scalars)
        seen.append(str(y.tolist()))
    assert len(general) == 2
    with pytest.raises(wl.ArgumentError, match="does not fit"):
        rates(y, 0.1, 0.9, 1, 128)
    for scalars, found in zip([*calls, (1e300, 0.1, 0, 127)], seen):
        general_path = rates.prepare(y, *scalars)
        general_path.call()
        assert str(y.tolist()) == found


def test_grids_are_told_apart(put, general):
    @wl.kernel
    def mark(y, STEP: wl.Const):
        y.store(wl.program_id(0) * STEP, wl.full((1,), 1, wl.f32))

    y = put(torch.zeros(8))
    for blocks in (1, 1, 1, 2, 2, 2, 1):
        for grid in ((blocks,), lambda meta, blocks=blocks: (blocks * meta["STEP"],)):
            mark[grid](y.zero_(), STEP=2)
            assert y.sum() == blocks * (1 + callable(grid))
    assert len(general) < 12


def test_results_are_new_and_nothing_is_kept_alive(put, general):
    pairs = [(put(torch.full((4, 8), n + 0.0)), put(torch.ones(4, 8))) for n in range(5)]
    results = [wl.kernels.saxpy(n + 1.0, *pair) for n, pair in enumerate(pairs)]
    assert [x.unique().item() for x in results] == [1, 3, 7, 13, 21] and len(general) <= 2
    references = [weakref.ref(x) for x in (*results, *(x for pair in pairs for x in pair))]
    del pairs, results
    assert not any(reference() is not None for reference in references)


def test_threads_do_not_mix(put):
    kernel, x, y = wl.kernel(affine), put(torch.ones(8)), put(torch.zeros(256))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: kernel(x, y[8 * n :][:8], n + 1.0, 8), range(32)))
    assert y.tolist() == torch.arange(1, 33).repeat_interleave(8).tolist()


def test_a_thread_may_have_no_context(put, general):
    kernel, x, y = wl.kernel(affine), put(torch.ones(8)), put(torch.zeros(8))
    for factor in (1.0, 2.0):
        kernel(x, y, factor, 8)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kernel, x, y, 3.0, 8).result()
    assert y.tolist() == [3] * 8 and len(general) == 2


def test_many_arrays_are_kept_apart(put, general, monkeypatch):
    monkeypatch.setattr(shortcut_code, "MAX_INLINE_CLASHES", 0)
    kernel, memory = wl.kernel(affine), put(torch.ones(32))
    for source, target in [(0, 8), (0, 8), (8, 0), (16, 24)]:
        kernel(memory[source:][:8], memory[target:][:8], 2.0, 8)
    assert memory[::8].tolist() == [4, 2, 1, 2] and len(general) == 2
    for source, target in [(0, 4), (4, 0)]:
        with pytest.raises(wl.ArgumentError, match="overlaps"):
            kernel(memory[source:][:8], memory[target:][:8], 2.0, 8)


def test_a_compiled_graph_keeps_its_layouts_writes_and_records(put, general):
    from warploom.frontend.torch_backend import backend, leftovers, programs

    def step(x, total):
        total.add_(x.sum(0))
        return x * 2, wl.kernels.saxpy(2.0, total, total + 1)

    torch.compiler.reset(), programs(clear=True), leftovers(clear=True)
    compiled, total, wanted = torch.compile(step, backend=backend), put(torch.zeros(8)), torch.zeros(8)
    for n in range(5):
        before, version = len(general), total._version
        doubled, other = compiled(x := put(torch.arange(32.0).view(8, 4) + n).T, total)
        wanted += x.sum(0).cpu()
        assert torch.equal(doubled, x * 2) and doubled.stride() == x.stride()
        assert torch.equal(other.cpu(), 3 * wanted + 1) and total._version > version
    assert len(general) == before and not leftovers()
    assert {record.calls for record in programs(clear=True)} == {5}


def centre(x, out, count):
    total = wl.empty((x.shape[0],), wl.f32, zeroed=True)
    for i, j in wl.grid(x.shape, step=(4, 8)):
        total.atomic_add(i, wl.sum(x.load((i, j), (4, 8)), 1))
    mean = 1 / x.shape[1]
    for i, j in wl.grid((count, x.shape[1]), step=(4, 8)):
        out.store((i, j), x.load((i, j), (4, 8)) - total.load(i, 4)[:, None] * mean)
    return total[1:]


def test_new_sizes_need_no_general_call(put, general):
    kernel, memory = wl.kernel(centre), put(torch.randn(16, 32))
    for rows, columns in [(3, 4), (6, 8), (5, 4), (7, 12), (3, 8), (10, 16), (13, 4), (9, 20)]:
        x, out = memory[:rows, :columns], put(torch.zeros(rows, columns))
        total = kernel(x, out, rows)
        torch.testing.assert_close((out, total), (x - x.mean(1, True), x.sum(1)[1:]))
    assert len(general) == 3
    shrunk = put(torch.zeros(8, 8))
    shrunk.untyped_storage().resize_(128)
    for x, out, message in [
        (memory[:6, :8], memory[4:10, :8], "overlaps"),
        (memory[:6, :8], memory[8:].as_strided((6, 8), (4, 1)), "elements overlap"),
        (memory[:8, :8], shrunk, "shrunk"),
    ]:
        with pytest.raises(wl.ArgumentError, match=message):
            kernel(x, out, 6)
    for x in (memory[:4, 1:7], memory[:1, :8], memory.T[:4, :8], memory[:0, :8]):
        kernel(x, out := put(torch.zeros(x.shape)), len(x))
        torch.testing.assert_close(out, x - x.mean(1, True))


@pytest.mark.parametrize("by_function", [False, True])
def test_sizes_that_recur_get_a_shortcut_of_their_own(put, general, by_function):
    @wl.kernel
    def mark(y):
        y.store(wl.program_id(0), wl.full((1,), y.shape[0], wl.f32))

    y = put(torch.zeros(32))
    for size in [*range(4, 32, 4), *[32] * 12]:
        mark[(lambda meta: len(meta["y"]) - 1) if by_function else size - 1](y.zero_()[:size])
        assert y.tolist() == [size] * (size - 1) + [0] * (33 - size)
    assert len(general) == 3 + 2


def test_tensor_maps_follow_new_sizes(put, general):
    copy, x = compiled("copy"), put(torch.randn(24, 64).half())
    for rows in range(2, 10):
        copy(x[rows : 2 * rows], y := put(torch.zeros(rows, 64).half()))
        assert torch.equal(y, x[rows : 2 * rows])
    assert len(general) == 3
