"""Seeing what `torch.compile` made: the list of programs, the checker, and the comparison with eager."""

import gc
import inspect
from collections import deque

import pytest

import warploom as wl

torch = pytest.importorskip("torch")

from warploom import interpreter  # noqa: E402
from warploom.dialects.levels import level_of  # noqa: E402
from warploom.frontend.torch_backend import backend, inspection, programs  # noqa: E402
from warploom.frontend.torch_backend.table import RULES  # noqa: E402

anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    programs(clear=True)


@anywhere
def test_programs_are_listed_with_their_latest_arguments(device):
    compiled = torch.compile(lambda x: (x * 2).lgamma().double() + 1, backend=backend, dynamic=True)
    for length in (5, 9):
        compiled(torch.ones(length, device=device))
    first, second = programs(clear=True)
    assert [(x.calls, x.arguments[0].shape) for x in (first, second)] == [(2, (9,))] * 2
    assert "f64" in second.program.ir("graph") and "f64" not in first.program.ir("graph")
    assert first.explain(card="H200").data["seconds"] > 0 and not programs()


def test_a_level_runs_cpu_tensors_under_the_checker(monkeypatch):
    levels, run = [], interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda m, *a, **k: levels.append(level_of(m)) or run(m, *a, **k))
    x = torch.randn(3, 8)
    found = torch.compile(lambda x: x.softmax(1), backend=backend, options={"level": "ptx"})(x)
    torch.testing.assert_close(found, x.softmax(1))
    assert levels == ["ptx"]


@pytest.mark.parametrize("options", [{"level": "sass"}, {"compare": "yes"}])
def test_bad_options_are_refused(options):
    with pytest.raises(wl.CompileError, match=next(iter(options))):
        backend(torch.fx.symbolic_trace(lambda x: x), [], options)


def step(x, state):
    y = x.exp() + torch.rand_like(x)
    z = y.tanh()
    state += z
    return (z * state).sum(1)


@anywhere
def test_the_first_op_that_differs_is_named(device, monkeypatch):
    x, state = torch.randn(4, 8, device=device), torch.zeros(4, 8, device=device)
    torch.compile(step, backend=backend, options={"compare": True})(x, state)
    assert 0 < state.min() < state.max() <= 1
    torch.compiler.reset()
    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, RULES[torch.ops.aten.sin.default])
    line = inspect.getsourcelines(step)[1] + 2
    with pytest.raises(wl.CheckError, match=rf"test_inspection.py:{line}: the result of aten.tanh is not"):
        torch.compile(step, backend=backend, options={"compare": True})(x, state)


def test_the_list_keeps_no_old_program_alive(monkeypatch):
    monkeypatch.setattr(inspection, "_LATEST", deque(maxlen=1))
    programs(clear=True)
    for size in (2, 3):
        torch.compiler.reset()
        torch.compile(lambda x: x.exp(), backend=backend, dynamic=False)(torch.ones(size))
    gc.collect()
    assert [each.arguments[0].shape for each in programs()] == [(3,)]
