"""What a call compiles, what it reuses, and where a kernel's source can come from."""

import dataclasses
import functools
import importlib
import linecache
import re
import subprocess
import sys
import types
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom.frontend.language import calls

from ..support.strided import from_gpu, to_gpu

NUMBER = 123
TABLE = {"number": [123]}
SETTINGS = types.SimpleNamespace(number=123)


def callee():
    return 123


def through_a_callee():
    return NUMBER


def left_to_python():
    try:
        return SETTINGS.number
    except AttributeError:
        return 0


class Built:
    def __init__(self):
        self.number = self.find()

    def find(self):
        return NUMBER


@dataclasses.dataclass(eq=False)
class Scale:
    number: int

    def __call__(self):
        return self.number


@wl.kernel
def record(out, source: wl.Const):
    out[0] = source()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def recorded(request):
    """What `record` stores. The array stays the same, so on a GPU the ready launch is tested."""
    out = np.zeros(1, np.int32) if request.param == "cpu" else to_gpu(np.zeros(1, np.int32))

    def call(source):
        record(out, source)
        return int(out[0] if request.param == "cpu" else from_gpu(out)[0])

    return call


@pytest.fixture
def translations(monkeypatch):
    made, translate = [], calls.translate
    monkeypatch.setattr(calls, "translate", lambda *arguments: made.append(1) or translate(*arguments))
    return made


def test_a_change_to_what_was_not_read_compiles_nothing(translations):
    class Trainer:
        def __init__(self):
            self.steps, self.number = 0, 7

    torch, trainer, out = pytest.importorskip("torch"), Trainer(), np.zeros(1, np.int32)
    table, unallocated = torch.zeros(3), torch.empty(5, device="meta")

    @wl.kernel
    def kernel(out):
        out[0] = (trainer.number if trainer else 0) * len(table) * table.element_size() + len(unallocated)

    for trainer.steps in range(2):
        table.add_(1)
        kernel(out)
    assert out[0] == 7 * 3 * 4 + 5 and len(translations) == 1
    table.resize_(2)
    kernel(out)
    assert out[0] == 7 * 2 * 4 + 5


CHANGES = {
    "global": (lambda: NUMBER, lambda patch: patch.setitem(globals(), "NUMBER", 456)),
    "global of a callee": (through_a_callee, lambda patch: patch.setitem(globals(), "NUMBER", 456)),
    "constructor": (lambda: Built().number, lambda patch: patch.setitem(globals(), "NUMBER", 456)),
    "item": (lambda: TABLE.get("number")[0], lambda patch: patch.setitem(TABLE, "number", [456])),
    "attribute": (lambda: SETTINGS.number, lambda patch: patch.setattr(SETTINGS, "number", 456)),
    "untranslated callee": (left_to_python, lambda patch: patch.setattr(SETTINGS, "number", 456)),
    "callee": (lambda: callee(), lambda patch: patch.setitem(globals(), "callee", lambda: 456)),
    "code": (lambda: callee(), lambda patch: patch.setattr(callee, "__code__", (lambda: 456).__code__)),
    "builtin": (lambda: abs(123), lambda patch: patch.setitem(globals(), "abs", lambda _: 456)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_outside_is_seen(recorded, monkeypatch, translations, change):
    source, edit = CHANGES[change]
    assert recorded(source) == recorded(source) == 123
    assert len(translations) <= 1
    edit(monkeypatch)
    assert recorded(source) == 456


def test_a_change_in_place_is_seen(recorded):
    number, weights, scale = 123, np.array([123]), Scale(123)
    sources = [lambda: number, lambda: weights[0], scale, functools.partial(lambda x: x.number, scale)]
    assert [recorded(source) for source in sources] == [123] * 4
    number = weights[0] = scale.number = 456
    assert [recorded(source) for source in sources] == [456] * 4


def test_equal_closures_share_a_program_but_not_their_future(recorded, translations):
    def make(number):
        def change(new):
            nonlocal number
            number = new

        return lambda: number, change

    (first, _), (second, change) = make(77), make(77)
    assert recorded(first) == recorded(second) == 77 and len(translations) <= 1
    change(78)
    assert (recorded(first), recorded(second)) == (77, 78)


def test_a_call_specialises_only_on_what_matters(translations):
    @wl.kernel
    def scale(x, factor, SIGN: wl.Const = 1):
        for i, j in wl.grid(x.shape, step=(4, 8)):
            x.store((i, j), x.load((i, j), (4, 8)) * factor * SIGN)

    for rows, columns, factor in [(3, 8, 2.0), (50, 4, 0.5), (1, 12, 1.0)]:
        x = np.ones((rows, columns), np.float32)
        scale(x, factor)
        assert (x == factor).all()
    assert len(translations) == 1
    scale(x[:, 1:], 2.0), scale(np.ones((8, 8), np.float32).T, 2.0), scale(x, 2.0, SIGN=1.0)
    assert len(translations) == 4


def test_a_program_takes_the_arguments_that_are_not_constant_with_any_strides():
    @wl.kernel
    def shift(x, BLOCK: wl.Const, amount, unused=None):
        i = wl.program_id(0) * BLOCK
        x.store(i, x.load(i, BLOCK) + amount)

    x = np.zeros(16, np.int32)
    program = shift[2].compile(x, 4, 1, arch="sm_90a", warps=2)
    program(x[::2], 5)
    assert_array_equal(x, [5, 0] * 8)
    assert ".reqntid 64" in program.ptx
    wl.compile(program.ir("tile"))(x, 1)
    assert_array_equal(x, [6, 1] * 4 + [5, 0] * 4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: record(x), "missing a required argument: 'source'"),
        (lambda x: record(x, callee, 1), "too many positional"),
        (lambda x: record(x, callee, out=x), "multiple values"),
        (lambda x: record(x, callee, num_warps=4), "write warps="),
        (lambda x: record({0}, callee), "`out` must be an array, a number, a list of those or None, not set"),
        (lambda x: record(x.astype(complex), callee), "`out` holds complex128"),
        (lambda x: record(np.broadcast_to(x, 1), callee), "read-only"),
        (lambda x: record[-1](x, callee), "the grid is -1"),
        (lambda x: record[1.5, 2](x, callee), "whole numbers"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(wl.ArgumentError, match=message):
        attempt(np.zeros(1, np.int32))


PROGRAM = """
import numpy as np, warploom as wl
def triple(n):
    return 3 * n if n > 0 else 0
@wl.kernel
def fill(x):
    for i in wl.grid(len(x)):
        x[i] = triple(i)
x = np.zeros(3, np.int32)
fill(x)
"""


def test_source_from_exec():
    decoy = PROGRAM.replace("3 * n", "3 + n")
    for text, expected in [(PROGRAM, [0, 3, 6]), (decoy, [0, 4, 5])]:
        exec(text, names := {})
        assert names["x"].tolist() == expected


def test_source_from_a_notebook(monkeypatch):
    """IPython keeps each cell in `linecache`, under a name that is no file."""
    cell, text = "<ipython-input-7-0a1b>", PROGRAM.replace("triple(i)", "triple(i) + missing")
    monkeypatch.setitem(linecache.cache, cell, (len(text), None, text.splitlines(keepends=True), cell))
    with pytest.raises(wl.CompileError, match=f"{cell}:8:28: `missing` is not defined"):
        exec(compile(text, cell, "exec"), {})


def test_source_from_the_command_line_and_from_nowhere():
    unseen = "exec(compile(sys.stdin.read(), '<stdin>', 'exec'))"
    script = f"{PROGRAM}print(x)\nimport sys\n{unseen}"
    typed = PROGRAM.replace("fill", "typed")
    done = subprocess.run([sys.executable, "-c", script], input=typed, capture_output=True, text=True)
    assert done.stdout == "[0 3 6]\n"
    assert "<stdin>:5: cannot find the source of typed" in done.stderr


def test_source_from_a_file_on_standard_input(tmp_path):
    (script := tmp_path / "script").write_text(f"{PROGRAM}print(x)")
    with script.open() as file:
        assert subprocess.check_output([sys.executable], stdin=file) == b"[0 3 6]\n"


def test_source_from_the_prompt(monkeypatch):
    """The prompt compiles one statement at a time, and keeps its lines in readline's history."""
    history, names = [], {}
    readline = SimpleNamespace(
        get_current_history_length=lambda: len(history), get_history_item=lambda n: history[n - 1]
    )
    monkeypatch.setitem(sys.modules, "readline", readline)
    for session, expected in [(PROGRAM, [0, 3, 6]), (PROGRAM.replace("3 * n", "3 + n"), [0, 4, 5])]:
        statements = [x.splitlines() for x in re.split(r"(?<!kernel)\n(?=\S)", session.strip())]
        for lines in statements:
            history += lines
            exec(compile("\n".join(lines) + "\n", "<stdin>", "single"), names)
        assert names["x"].tolist() == expected


@pytest.mark.skipif(not hasattr(linecache, "_interactive_cache"), reason="needs the prompt of Python 3.13")
def test_source_pasted_into_the_new_prompt():
    from _pyrepl.console import InteractiveColoredConsole

    InteractiveColoredConsole(names := {}).runsource(PROGRAM, "<python-input-0>")
    assert names["x"].tolist() == [0, 3, 6]


def test_an_edited_callee_is_read_again(tmp_path, monkeypatch, recorded):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    file = tmp_path / "edited.py"
    file.write_text("def number():\n    return 120 + 3\n")
    module = importlib.import_module("edited")
    source = lambda: module.number()  # noqa: E731
    assert recorded(source) == 123
    file.write_text("def number():\n    return 460 - 4  # Edited.\n")
    importlib.reload(module)
    assert recorded(source) == 456
