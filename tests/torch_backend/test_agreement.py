"""Where compiling could quietly differ from eager: layouts, order, integers, edge values and errors."""

import inspect
import logging
import math
from types import SimpleNamespace

import pytest

import warploom as wl

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from warploom.frontend.torch_backend import backend, compiler, leftovers, streams  # noqa: E402
from warploom.frontend.torch_backend.table import RULES  # noqa: E402

F, aten = torch.nn.functional, torch.ops.aten
anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    leftovers(clear=True)
    with torch.no_grad():
        yield


def twin(x):
    if not torch.is_tensor(x):
        return x
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def agree(function, *calls, left=(), tolerance=None, **keywords):
    """Results, their layouts and what is done to the arguments all match, and PyTorch ran only `left`."""
    compiled = torch.compile(function, backend=backend, **keywords)
    for arguments in calls:
        ours, theirs = list(map(twin, arguments)), list(map(twin, arguments))
        found, wanted = compiled(*ours), function(*theirs)
        torch.testing.assert_close(
            (found, ours), (wanted, theirs), equal_nan=True, check_stride=True, atol=tolerance, rtol=tolerance
        )
    assert {x.op for x in leftovers()} == set(left), leftovers()
    return found, wanted


@torch.library.custom_op("agreement::add_ten", mutates_args=["x"])
def add_ten(x: torch.Tensor) -> None:
    x.add_(10)


@anywhere
@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_to_a_slice_with_gaps(device, dynamic):
    def function(x):
        x[:1].add_(1)
        add_ten(x[2])
        return x * 1

    whole = torch.arange(63.0, device=device).reshape(7, 9)
    left = ["aten.slice_scatter.default", "aten.copy_.default", "auto_functionalized_v2"]
    agree(function, [whole[1:6, 2:6]], left=left, dynamic=dynamic)
    torch.compiler.reset()
    agree(function, [whole[2:]], left=left, dynamic=dynamic)


@anywhere
def test_a_result_keeps_its_offset_and_the_rest_of_its_storage(device):
    def function(x, y):
        patched = x.slice_scatter(y * 2, 0, 1, 2)
        return patched, patched.as_strided([3, 4], [4, 1], 0) + 1

    whole = torch.randn(3, 3, 4, device=device)
    found, wanted = agree(function, [whole[1], whole[0, :1]], left=["aten.slice_scatter.default"])
    assert found[0].storage_offset() == wanted[0].storage_offset() == 12


@anywhere
def test_an_update_of_a_slice_with_gaps_is_compiled(device):
    def function(cache, new):
        cache[:, 2:3] = new.exp()
        return cache.sum(1)

    agree(function, [torch.randn(2, 3, 8, device=device)[1, :, :5], torch.randn(3, 1, device=device)])


@anywhere
def test_strides_of_short_axes_and_aliases(device):
    def function(x, y):
        z = x + 1
        return z, z[1:], z.expand(2, -1, -1, -1, -1), z.clone(), x[0], y.clone()

    x = torch.randn(3, 1, 4, 5, device=device).to(memory_format=torch.channels_last)
    y = torch.randn(24, device=device).as_strided([4, 1, 6], [1, 99, 4])
    found, _ = agree(function, [x, y])
    owners = [x.untyped_storage().data_ptr() for x in found[:4]]
    assert owners[0] == owners[1] == owners[2] != owners[3] and found[0]._base is None


def test_a_decomposition_that_ends_in_a_slice_leaves_no_gaps():
    def function(gradient, x):
        return torch.ops.aten.avg_pool2d_backward(gradient, x, [3, 3], [2, 2], [1, 1], False, True, None)

    agree(function, [torch.randn(2, 2, 3), torch.randn(2, 3, 6)])


@anywhere
def test_a_norm_drops_an_axis_of_one_element(device):
    def function(a, b):
        return torch.cdist(a, b, 1.5), torch.linalg.vector_norm(b, 3, -1)

    agree(function, [torch.randn(2, 1, device=device), torch.randn(5, 1, device=device)])


def test_nothing_crosses_a_custom_op(monkeypatch):
    events = []

    @torch.library.custom_op("agreement::mark", mutates_args=())
    def mark(x: torch.Tensor) -> torch.Tensor:
        events.append("mark")
        return x.clone()

    mark.register_fake(torch.empty_like)
    run = compiler.RecordedProgram.__call__
    monkeypatch.setattr(compiler.RecordedProgram, "__call__", lambda *x: events.append("region") or run(*x))
    torch.compile(lambda x, y: (x * 2, mark(y), x * 3), backend=backend)(torch.ones(3), torch.ones(3))
    assert events == ["region", "mark", "region"]


def test_random_ops_keep_their_order():
    def function(x):
        first = torch.poisson((x + 3).lgamma() * 2)
        return first, torch.rand(4)

    compiled, results = torch.compile(function, backend=backend), []
    for each in (compiled, function):
        torch.manual_seed(1)
        results.append(each(torch.arange(4.0)))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("case", range(4))
def test_work_waits_for_an_event_on_its_own_stream(case):
    producer, side, ready = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()

    def by_the_stream(x):
        with torch.cuda.stream(side):
            side.wait_event(ready)
            return x * 2

    def by_the_event(x):
        with torch.cuda.stream(side):
            ready.wait(side)
            return x * 2

    def on_the_current(x):
        ready.wait()
        return x * 2

    def for_the_producer(x):
        torch.cuda.current_stream().wait_stream(producer)
        return x * 2

    function = [by_the_stream, by_the_event, on_the_current, for_the_producer][case]
    compiled = torch.compile(function, backend=backend)
    for value in (1, 2, 3):
        x = torch.zeros(1000, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
            ready.record()
        found = compiled(x)
        torch.cuda.synchronize()
        assert (found == 2 * value).all(), leftovers()


@pytest.mark.parametrize("compiles", [True, False])
def test_events_are_asked_to_wait_and_record(compiles, monkeypatch):
    calls = []
    event = SimpleNamespace(
        wait=lambda s: calls.append(("wait", s)), record=lambda s: calls.append(("record", s))
    )
    monkeypatch.setattr(streams, "get_external_object_by_index", [event, "stream"].__getitem__)

    def function(x):
        torch.ops.streams.wait_event(0, 1)
        y = x * 2
        torch.ops.streams.record_event(0, 1)
        return (y,)

    module = make_fx(function, tracing_mode="fake")(torch.ones(2))
    rewriter = compiler._Rewriter(module, compiler.Partition(module.graph), {}, None, False)
    run = rewriter.rewritten() if compiles else streams.uncompiled(module)
    assert run(torch.ones(2))[0].tolist() == [2, 2] and calls == [("wait", "stream"), ("record", "stream")]


def test_a_wait_that_is_traced_as_a_method_is_kept():
    waits = []

    class Stream(torch.Stream):
        def synchronize(self):
            waits.append(self)

    graph, stream = torch.fx.Graph(), Stream(device="cpu")
    given, x = graph.placeholder("stream"), graph.placeholder("x")
    given.meta["example_value"] = stream
    graph.call_method("synchronize", (given,))
    graph.output((graph.call_function(torch.neg, (x,)),))
    arguments = [stream, torch.ones(2)]
    (found,) = backend(torch.fx.GraphModule({}, graph), arguments)(*arguments)
    assert found.tolist() == [-1, -1] and len(waits) == 1 and "synchronize" in leftovers()[0].reason


@anywhere
def test_integers_of_any_sign_and_size(device):
    def function(x, whole, n):
        return x * n, whole + n, whole.int() > n, whole * ((n * n * 7919) % 101), whole + n // 4

    x, whole = torch.randn(5, device=device), torch.arange(5, device=device)
    agree(function, *([x, whole, n] for n in (2, 5, -3, 0, 2**40 + 1, -(2**62))))


@anywhere
def test_integers_as_bounds_and_steps(device):
    def function(x, a, step):
        y = x.clone()
        y[a::step] = 7
        return x[a:] * 2, x[:a:step] + 1, y

    x = torch.randn(7, device=device)
    agree(function, *([x, *bounds] for bounds in [(2, 2), (3, 3), (-4, 2), (-20, 3), (20, 2)]), dynamic=True)


@anywhere
def test_integers_as_geometry(device):
    def function(x, w, n):
        return F.conv2d(x, w, stride=n, dilation=n - 1, padding=n)

    x, w = torch.randn(1, 2, 9, 9, device=device), torch.randn(3, 2, 2, 2, device=device)
    agree(function, *([x, w, n] for n in (2, 3)), tolerance=1e-4 if device == "cpu" else 1e-2)


@anywhere
def test_head_counts(device):
    def function(q, k):
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=True).contiguous()

    shapes = [[(2, 6, 5, 8), (2, 3, 7, 8)], [(2, 12, 5, 8), (2, 4, 7, 8)]]
    calls = ([torch.randn(shape, device=device).half() for shape in pair] for pair in shapes)
    agree(function, *calls, dynamic=True, tolerance=5e-3)


def test_modes():
    for mode in torch._inductor.list_mode_options():
        agree(lambda x: x + 1, [torch.ones(2)], mode=mode)
    with pytest.raises(Exception, match="no mode 'quick'; the modes are default"):
        torch.compile(lambda x: x + 1, backend=backend, mode="quick")(torch.ones(2))


def wrapping(x):
    small, byte = (x * 9).to(torch.int8), (x * 9).long().to(torch.uint8)
    compared = small < 1000, small == 257, byte > -3, small.int() >= 2**31, byte < small, small < 0.5
    return (
        *compared,
        small + 1000,
        small // 300,
        byte * 77 - 200,
        ~byte,
        byte.sum(),
        byte >> 2,
        small << small,
    )


def roots(x):
    edges = torch.where(x > 0, -math.inf, x * 0)
    found = [edges.to(dtype) ** power for dtype in (x.dtype, torch.half) for power in (0.5, -0.5)]
    return *found, 1 / found[0]


def no_dims(x):
    return x.sum([]), x.amax([]), (x > 0).any([]), (x > 0).all([]), x.var([]), x.flip([]), x.count_nonzero([])


def no_axes(x):
    x, zero = x.sum(), torch.zeros((), dtype=torch.long, device=x.device)
    gathered = x.gather(0, zero), x.index_select(0, zero[None])
    return x.flip(0), x.cumsum(0), x.softmax(-1), *x.max(0), x.argmax(), x.mean(0), *x.cummax(0), *gathered


def no_elements(x):
    none = x[:0]
    return none + 1, none.sum(0), none.mean(), none.t() @ none, torch.cat([none, x]), (none > 0).all()


def divisions(x):
    y = (x * 3).round()
    return x % -0.7, y // y.flip(0), y % y.flip(1), y.div(2, rounding_mode="trunc"), x.signbit()


@anywhere
@pytest.mark.parametrize("function", [wrapping, roots, no_dims, no_axes, no_elements, divisions])
def test_edge_values(function, device):
    agree(function, [torch.randn(4, 6, device=device)])


@anywhere
def test_bytes_as_arguments(device):
    x = torch.tensor([0, 1, 127, 128, 255], dtype=torch.uint8, device=device)
    agree(lambda x: (x / 255, x + 1, x.max(), x.flip(0) // 3), [x])


@anywhere
def test_a_lazily_negated_view(device):
    x = torch.randn(5, dtype=torch.cfloat, device=device).conj().imag
    torch.testing.assert_close(torch.compile(lambda x: x.exp(), backend=backend)(x), x.exp())
    assert not leftovers()


@anywhere
def test_running_statistics_of_16_bits(device):
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    agree(function, [torch.rand(shape, device=device).bfloat16() for shape in [(6, 8), 8, 8]], tolerance=2e-2)


def test_a_long_chain_of_views():
    def function(x):
        x = x * 2
        for _ in range(350):
            x = x[1:]
        return x, x + 1

    agree(function, [torch.randn(360)])


def several(x):
    return (x.exp() + 1).sin().cos() * 2


def test_an_error_in_a_rule_leaves_one_op(monkeypatch, caplog):
    monkeypatch.setitem(RULES, aten.sin.default, lambda *_: 1 / 0)
    with caplog.at_level(logging.INFO, "warploom"):
        agree(several, [torch.randn(5)], left=["aten.sin.default"])
    assert "aten.sin.default is left to PyTorch: internal error: ZeroDivisionError" in caplog.text


def test_an_error_in_the_compiler_leaves_one_op(monkeypatch):
    def failing(module, **options):
        assert not any(op.name == "math.sin" for op in module.walk())
        return wl.compile(module, **options)

    monkeypatch.setattr(compiler, "compile", failing)
    agree(several, [torch.randn(5)], left=["aten.sin.default"])


def test_a_call_that_a_program_refuses_runs_in_pytorch(caplog):
    def function(x):
        return x[-3:] * x.shape[0]

    found = torch.compile(function, backend=backend, dynamic=True)(torch.ones(1).expand(2**32))
    assert found.tolist() == [2**32] * 3
    assert "no extent may exceed" in caplog.text


def test_a_failed_check_names_the_op_and_the_line():
    table, bad = torch.nn.Embedding(5, 4), torch.tensor([1, 5])

    def function(at):
        return table(at) + 1

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(wl.CheckError, match=rf"test_agreement.py:{line}:.*aten.embedding is out of range"):
        torch.compile(function, backend=backend)(bad)
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(wl.CheckError, match=rf"test_agreement.py:{line}:.*aten.embedding is out of range"):
        torch.compile(torch.nn.Sequential(table), backend=backend)(bad)


@anywhere
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_8_bit_floats_convert_as_in_eager(dtype, device):
    def function(wide, narrow, rows):
        moved = torch.cat([narrow, narrow.T])[rows]
        rounded = [x.to(dtype) for x in (wide, wide.double(), wide.half(), wide.bfloat16(), rows * 99)]
        return *rounded, moved, wide.to(dtype).float() + 1, narrow.bfloat16() * 3

    narrow = torch.arange(256, device=device).to(torch.uint8).view(dtype).view(16, 16)
    every = narrow.float().flatten().sort().values
    ties = (every + every.roll(1)) / 2
    wide = torch.stack([every, ties, ties * 1.0001, every * 1.07, every * 1e4, every / 3] * 3)
    wide[-1, :2] = torch.tensor([math.inf, -math.inf])
    arguments = wide, narrow, torch.tensor([3, 31, 0], device=device)
    found = torch.compile(function, backend=backend, options={"level": "ptx"})(*arguments)
    for ours, theirs in zip(found, function(*arguments), strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)
    assert not leftovers()


@anywhere
def test_an_identity_matrix_of_over_255_rows(device):
    def function(x):
        return x + torch.eye(300, device=device), torch.eye(3, 70000, dtype=torch.bool, device=device)

    agree(function, [torch.randn(300, 300, device=device)])
