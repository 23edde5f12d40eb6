"""Writes to inputs, and scatters: that they do what eager's do, and cost only what they touch."""

import logging
import re

import pytest

import warploom as wl

torch = pytest.importorskip("torch")

from warploom.frontend.torch_backend import backend, compiler, leftovers  # noqa: E402

from .test_agreement import _fresh, agree, anywhere  # noqa: E402, F401

ROWS = 37  # No array that a test's program needs for itself has an axis of this extent.


@pytest.fixture
def programs(monkeypatch):
    made = []
    monkeypatch.setattr(compiler, "compile", lambda *x, **y: made.append(wl.compile(*x, **y)) or made[-1])
    return made


def copies_the_array(programs):
    return any(re.search(rf"host\.alloc.*[<x]{ROWS}x", program.ir("tile")) for program in programs)


def put(key):
    def function(x, at, new):
        x[key(at)] = new[0, 0]
        return x[:, :4].sum(1)

    return function


UPDATES = {
    "index_copy": lambda x, at, new: x.index_copy_(1, at, new),
    "index_add": lambda x, at, new: x.index_add_(1, at - at // 2, new, alpha=2)[:, :4] * 2,
    "index_fill": lambda x, at, new: x.index_fill_(1, -at, 3)[0],
    "scatter_add": lambda x, at, new: x.scatter_add_(1, (at // 9)[None, :, None].expand(2, 3, 8), new),
    "scatter_amax": lambda x, at, new: x.scatter_reduce_(1, new.long().abs(), new, "amax"),
    "negative_index": put(lambda at: (slice(None), -at)),
    "two_indices": put(lambda at: (at % 2, at)),
    "nested_slices": put(lambda at: (slice(0, 1), slice(2, None, 9))),
    "index_of_a_row": put(lambda at: (1, at)),
    "through_a_reshape": lambda x, at, new: x.view(-1, 8).index_copy_(0, at + 30, new[0])[:4] + 1,
    "through_a_transpose": lambda x, at, new: x.transpose(0, 1).index_add_(0, at, new.transpose(0, 1))[5] + 1,
    "twice": lambda x, at, new: (x[:, :3].add_(new).sum(), x[1:, 1:4].mul_(new[1:]).sum()),
}


@anywhere
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_is_made_in_place(name, device, programs):
    x, new = torch.randn(2, ROWS, 8, device=device), torch.randn(2, 3, 8, device=device)
    agree(UPDATES[name], [x, torch.tensor([20, 1, 3], device=device), new], tolerance=1e-5)
    assert len(programs) == 1 and not copies_the_array(programs)


@pytest.mark.parametrize("level", ["graph", "ptx"])
def test_an_update_at_other_levels(level):
    arguments = [torch.randn(2, ROWS, 8), torch.tensor([20, 1, 1]), torch.randn(2, 3, 8)]
    agree(UPDATES["through_a_transpose"], arguments, options={"level": level})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_few_rows_are_added_to_a_large_array(dtype, programs):
    x, new = (torch.randint(4, (rows, ROWS, 64), device="cuda").to(dtype) for rows in (4096, 300))
    agree(lambda x, at, new: x.index_add_(0, at, new), [x, torch.randint(50, (300,), device="cuda"), new])
    assert not copies_the_array(programs)


@anywhere
def test_an_input_in_another_order_and_of_any_size_is_updated_in_place(device, programs):
    def arguments(batch, count):
        x = torch.randn(ROWS, batch, 8, device=device).transpose(0, 1)
        torch._dynamo.mark_static(x, 1)
        return x, torch.arange(count, device=device) * 2, torch.randn(batch, count, 8, device=device)

    agree(UPDATES["index_copy"], arguments(2, 3), arguments(4, 5), dynamic=True)
    assert len(programs) == 1 and "xf32" not in "".join(re.findall(r"host\.alloc.*", programs[0].ir("tile")))


@anywhere
def test_pytorch_reads_the_old_value_and_then_the_new(device, programs):
    def function(x, at, new):
        before = torch.special.i1(x * 2).sum() + torch.special.i1(x).sum()
        x.index_copy_(0, at, new)
        return before + torch.special.i1(x).sum()

    x, new = torch.rand(ROWS, 8, device=device), torch.rand(2, 8, device=device)
    agree(function, [x, torch.tensor([4, 2], device=device), new], left=["aten.special_i1.default"])
    assert not copies_the_array(programs[1:])


@anywhere
def test_a_dense_restriding_stays_in_its_region(device, programs):
    def function(x):
        pooled = torch.nn.functional.adaptive_avg_pool2d(x, 1) * 2
        return pooled, (x + 1).as_strided([6, 20], [1, 6]) * 2

    agree(function, [torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)])
    assert len(programs) == 1


@anywhere
def test_inputs_change_places(device):
    def function(a, b):
        old = a.clone()
        a.copy_(b.T)
        b.copy_(old)
        return old, a

    agree(function, [torch.randn(40, 40, device=device), torch.randn(40, 40, device=device)])


@anywhere
def test_overlapping_inputs_are_written_once(device, caplog):
    def function(a, b):
        return a.add_(b * 2).sum()

    compiled, whole = torch.compile(function, backend=backend), torch.arange(12.0, device=device)
    compiled(whole[:8].clone(), whole[4:].clone())
    for _ in range(2):  # First with a graph that was traced for separate inputs, and then with a new one.
        ours, theirs = whole.clone(), whole.clone()
        with caplog.at_level(logging.ERROR):
            found = compiled(ours[:8], ours[4:])
        torch.testing.assert_close((found, ours), (function(theirs[:8], theirs[4:]), theirs))
        torch.compiler.reset()


def test_a_call_that_fails_after_a_write_is_not_run_again(monkeypatch):
    def failing(*arguments, **options):
        program = wl.compile(*arguments, **options)

        def run(self, *values):
            program.interpret(*values)
            raise RuntimeError("the launch failed")

        monkeypatch.setattr(type(program), "__call__", run)
        return program

    monkeypatch.setattr(compiler, "compile", failing)
    x = torch.zeros(4)
    with pytest.raises(RuntimeError, match="the launch failed"):
        torch.compile(lambda x: x.add_(1), backend=backend)(x)
    assert x.tolist() == [1] * 4


@anywhere
def test_a_result_that_is_an_input_stays_one_and_its_version_moves(device):
    x = torch.zeros(2, 4, device=device)
    whole, row = torch.compile(lambda x: (x.add_(1), x[1]), backend=backend)(x)
    assert whole is x and row.data_ptr() == x[1].data_ptr() and x._version == 1 and x.sum() == 8


@anywhere
def test_a_model_that_changes_its_buffers_runs_twice_before_its_backward_pass(device):
    found = []
    for wrap in (lambda x: x, torch.compile(backend=backend)):
        torch.manual_seed(0)
        model, x = torch.nn.BatchNorm1d(3).to(device), torch.randn(2, 5, 3, device=device)
        with torch.enable_grad():
            run = wrap(model)
            (run(x[0]) * run(x[1])).sum().backward()
        found.append([model.weight.grad, *model.buffers()])
    torch.testing.assert_close(*found)


@anywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool])
def test_repeated_indices(device, dtype):
    def function(x, at, new):
        same = new[:1].expand_as(new)  # On a GPU, eager does not say which of several values stays.
        return x.index_put((at,), same), x.index_put((at,), new, accumulate=True), x.index_fill(0, at, 1)

    x, new = (torch.randint(5, (rows, 4), device=device).to(dtype) for rows in (6, 5))
    agree(function, [x, torch.tensor([1, -5, 3, 1, 1], device=device), new])


@anywhere
def test_sums_of_16_bit_floats_do_not_stall(device):
    x, ones = torch.zeros(3, dtype=torch.bfloat16, device=device), torch.ones(1024, device=device)
    function = torch.compile(lambda x, at, new: x.index_put((at,), new, accumulate=True), backend=backend)
    assert function(x, ones.long(), ones.bfloat16()).tolist() == [0, 1024, 0] and not leftovers()


@anywhere
def test_a_mask_is_a_where(device):
    def function(x, rows, new):
        x[x < 0] = 0.5
        x[:, rows] = new
        return x.index_put((x > 1,), new[0], accumulate=True), x.masked_scatter(rows[:, None], x * 2)

    x = torch.randn(2, 5, 4, device=device)
    agree(function, [x, x[0, :, 0] > 0, torch.randn(4, device=device)])


def test_deterministic_sums_go_to_pytorch():
    arguments = [torch.randn(4, 3), torch.tensor([1, 1]), torch.randn(2, 3)]
    compiled = torch.compile(lambda x, at, new: x.index_add(0, at, new), backend=backend)
    compiled(*arguments)
    assert not leftovers()
    torch.use_deterministic_algorithms(True)
    try:
        compiled(*arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [x.reason for x in leftovers()] == ["its sums must be deterministic"]


@pytest.mark.parametrize("index", [-1, 4])
def test_a_bad_index_is_reported_in_the_name_of_its_op(index):
    function = torch.compile(lambda x, at, new: x.index_copy_(0, at, new), backend=backend)
    with pytest.raises(wl.CheckError, match=r"test_mutations\.py.*index_copy.* out of range"):
        function(torch.zeros(4, 2), torch.tensor([index]), torch.ones(1, 2))


@anywhere
def test_an_optimizer_step_is_one_launch(device, programs):
    def step(weights, gradients, means):
        torch._foreach_lerp_(means, gradients, 0.1)
        scales = torch._foreach_add(torch._foreach_abs(means), [1.0, 2.0, 3.0])
        torch._foreach_addcdiv_(weights, means, scales, -0.5)
        torch._foreach_zero_(gradients)

    state = [torch.randn(shape, device=device) for _ in range(3) for shape in ((4, 8), (ROWS, 3), (100,))]
    agree(lambda *x: step(list(x[:3]), list(x[3:6]), list(x[6:])), state)
    (program,) = programs
    assert program.ir("tile").count("tile.grid") == 1
    assert "host.alloc" not in program.ir("tile")
