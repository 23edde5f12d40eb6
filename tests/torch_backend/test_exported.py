"""`wl.compile` of an exported model: one program that takes and gives what the model does."""

import copy
import inspect
import json
import subprocess
import sys
import zipfile
from typing import NamedTuple

import numpy as np
import pytest

import warploom as wl

torch = pytest.importorskip("torch")

from torch.export import Dim, export  # noqa: E402

nn, F = torch.nn, torch.nn.functional
anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Decoder(nn.Module):
    """Its head shares the embedding's weight."""

    def __init__(self, width=32, words=50):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(words, width), nn.Linear(width, 3 * width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight, self.unused = self.embed.weight, nn.Parameter(torch.ones(3))
        self.register_buffer("gain", torch.rand(width), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(self.norm(x) * self.gain)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4, 6).bfloat16().t())
        self.register_buffer("total", torch.zeros(6, 4))

    def forward(self, x):
        self.total += x * self.scale
        x[0] = 1
        return {"sum": self.total.sum(1), "nothing": None}


@anywhere
def test_weights_are_bound_and_shared_with_the_model(device):
    model, tokens = Decoder().to(device), torch.randint(50, (2, 9), device=device)
    program = wl.compile(export(model, (tokens,)))
    assert isinstance(program, wl.Program) and [x.name for x in program.parameters] == ["tokens"]
    assert "dense" not in program.ir("graph")
    for _ in range(2):
        torch.testing.assert_close(program(tokens), model(tokens), atol=1e-3, rtol=1e-3)
        model.qkv.bias.data += 1


def test_a_model_on_meta_compiles_and_explains(tmp_path):
    with torch.device("meta"):
        model, tokens = Decoder(2048, 100_000).bfloat16(), torch.zeros(4, 1024, dtype=torch.int64)
    program = wl.compile(export(model, (tokens,)))
    data = program.explain(tokens, card="H200").data
    assert 0 < data["floor_seconds"] <= data["seconds"] < 3 * data["floor_seconds"]
    assert 3 <= len(program.launches(tokens)) <= 6
    for needs_values in (
        lambda: program(torch.zeros_like(tokens, device="cpu")),
        lambda: program.save(tmp_path / "p"),
    ):
        with pytest.raises(wl.ArgumentError, match="weights are on the device `meta`"):
            needs_values()
    assert not list(tmp_path.iterdir())


class Pair(NamedTuple):
    scaled: object
    count: object


class Nested(nn.Module):
    def forward(self, parts, steps, flag, *, extra):
        a, b = parts
        scaled = (a[1:] + b[::2]) * steps / b.shape[0] ** 0.5
        return Pair(scaled + extra["shift"] if flag else scaled, a.shape[0] * 3), [scaled, scaled]


@anywhere
def test_nested_inputs_and_dynamic_shapes(device):
    def inputs(rows, steps):
        return (
            [torch.randn(rows + 1, 3, device=device), torch.randn(3, 2 * rows, device=device).t()],
            steps,
            True,
        )

    model, extra, rows = Nested(), {"shift": torch.ones(3, device=device)}, Dim("rows", min=3, max=40)
    shapes = {
        "parts": [{0: rows + 1}, {0: 2 * rows}],
        "steps": Dim.DYNAMIC,
        "flag": None,
        "extra": {"shift": None},
    }
    program = wl.compile(export(model, inputs(5, 4), {"extra": extra}, dynamic_shapes=shapes))
    for given in (inputs(3, 2), inputs(17, 9)):
        found = program(*given, extra=extra)
        torch.testing.assert_close(found, model(*given, extra=extra))
        assert type(found[0]) is Pair
    parts = given[0]
    for arguments, message in [
        ((*inputs(41, 2), extra), "axis 0 of `parts_0` being at most 41"),
        (([parts[0], parts[1][2:]], 2, True, extra), "mismatched shapes"),
        ((parts, 2, False, extra), "`flag` was True"),
        ((parts[:1], 2, True, extra), "`parts` must be a list with 2 items"),
        ((parts, 2, True), r"takes the inputs \(parts, steps, flag, extra\)"),
    ]:
        with pytest.raises(wl.ArgumentError, match=message):
            program(*arguments)


LOADER = """
import sys, numpy as np, warploom as wl
program, x = wl.load(sys.argv[1]), np.ones((6, 4), np.float32)
sums = [program(x.copy())["sum"].tolist()]
if sys.argv[2] == "cuda":
    import cupy
    sums.append(program(cupy.asarray(x))["sum"].tolist())
sums.append(program(x.copy())["sum"].tolist())
assert "torch" not in sys.modules
print(sums)
"""


@anywhere
def test_state_is_written_in_place_and_saved(device, tmp_path):
    model, x = Tally().to(device), torch.randn(6, 4, device=device)
    twin, y, program = copy.deepcopy(model), x.clone(), wl.compile(export(model, (x.clone(),)))
    for _ in range(2):
        torch.testing.assert_close([program(x), x, model.total], [twin(y), y, twin.total])
    program.save(path := tmp_path / "tally.warploom")
    assert json.loads(zipfile.ZipFile(path).read("program.json"))["format"] == 3
    done = subprocess.run([sys.executable, "-c", LOADER, path, device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for found in json.loads(done.stdout):
        np.testing.assert_allclose(found, twin(torch.ones_like(x))["sum"].tolist(), atol=1e-4)
    loaded = wl.load(path)
    torch.testing.assert_close(loaded(y.clone()), program(y.clone()))


@anywhere
def test_random_numbers_follow_the_seed_of_pytorch(device):
    x = torch.ones(200, device=device)
    program, results = wl.compile(export(nn.Dropout(0.5), (x,))), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(program(x).tolist())
    assert results[0] == results[2] != results[1] and set(results[0]) == {0, 2}


@pytest.mark.parametrize(
    ("function", "op"), [(lambda x: x.lgamma() + 1, "aten.lgamma"), (lambda x: x[x > 0], "aten.index")]
)
def test_an_op_with_no_rule_is_refused_with_its_line(function, op):
    line = inspect.getsourcelines(Function.forward)[1] + 1
    with pytest.raises(wl.CompileError, match=rf"test_exported.py:{line}: {op}"):
        wl.compile(export(Function(function), (torch.ones(4),)))


class Experts(nn.Module):
    def forward(self, rows, weights, ends):
        return torch._grouped_mm(rows, weights, ends)


@anywhere
def test_grouped_matmul(device):
    a, b = torch.randn(200, 16, device=device).bfloat16(), torch.randn(4, 16, 24, device=device).bfloat16()
    ends = torch.tensor([3, 3, 140, 190], dtype=torch.int32, device=device)
    wanted = torch.cat([a[:3] @ b[0], a[3:140] @ b[2], a[140:190] @ b[3], a.new_zeros(10, 24)])
    torch.testing.assert_close(wl.compile(export(Experts(), (a, b, ends)))(a, b, ends), wanted)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_sizes_that_took_another_branch_are_refused(through_a_file, tmp_path):
    model = Function(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    exported = export(model, (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},))
    if through_a_file:
        torch.export.save(exported, tmp_path / "model.pt2")
        exported = torch.export.load(tmp_path / "model.pt2")
    program = wl.compile(exported)
    assert program(torch.ones(4)).tolist() == [2] * 4
    with pytest.raises(wl.ArgumentError, match="exported for sizes with"):
        program(torch.ones(7))


def test_an_assertion_on_elements_is_kept():
    def doubled(x):
        torch._assert_async((x < 3).all(), "a class is too large")
        return x * 2

    program = wl.compile(export(Function(doubled), (torch.tensor([0, 2]),)))
    assert program(torch.tensor([1, 0])).tolist() == [2, 0]
    with pytest.raises(wl.CheckError, match=r"test_exported.py.*a class is too large"):
        program(torch.tensor([1, 3]))
