"""Kernels are named after their ops, and after the module that holds those."""

import re

import numpy as np
import pytest

import warploom as wl

VECTOR = "tensor<64xf32>"


def names(program):
    return {x.removesuffix("_strided") for x in re.findall(r"\.entry (\w+?)_kernel(?:_\d+)?\(", program.ptx)}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: np.tanh(x @ x.T + 1), "matmul_add_tanh"),
        (lambda x: (x * x).sum(axis=1), "mul_sum"),
        (lambda x: x.argmax(axis=1), "argmax"),
        (lambda x: x.T.astype(np.float32), "copy"),
    ],
)
def test_after_the_ops_of_a_graph(function, name):
    assert names(wl.compile(wl.trace(function, wl.TensorSpec((64, 64), np.float16)))) == {name}


@pytest.mark.parametrize("text", ["", "9.7", r"a b.\22\0A}; // é", "模型.层", "x." * 99 + "y" * 999])
def test_any_text_gives_a_short_identifier(text):
    source = f"""func.func @main(%x: {VECTOR}) -> {VECTOR} {{
      %y = math.exp %x {{warploom.name = "{text}"}} : {VECTOR}
      func.return %y : {VECTOR}
    }}"""
    entries = re.findall(r"\.entry (.*)\(", wl.compile(source).ptx)
    assert entries and all(re.fullmatch("[a-z][a-z0-9_]{0,79}", x) for x in entries)


def test_the_layers_of_a_model_share_their_names(monkeypatch):
    torch = pytest.importorskip("torch")
    from warploom.frontend.torch_backend import backend, compiler

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = (torch.nn.Linear(32, 32, bias=False) for _ in range(2))

        def forward(self, x):
            return torch.nn.functional.silu(self.gate(x)) * self.up(x)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.ModuleDict({"mlp": Gated()}) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = layer["mlp"](x)
            return x

    made = []
    monkeypatch.setattr(compiler, "compile", lambda *a, **k: made.append(wl.compile(*a, **k)) or made[-1])
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(Model().half(), backend=backend)(torch.ones(64, 32).half())
    (program,) = made
    assert names(program) == {"layers_mlp_linear_silu_mul"}
    assert wl.compile(program.ir("graph")).ptx == program.ptx
