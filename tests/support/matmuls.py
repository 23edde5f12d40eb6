"""Matmul programs at the `graph` level, with inputs whose result every level must give bit for bit.

Inputs are integers from -2 to 2, so no order of summation rounds, and a stale slot of a ring cannot hide.
"""

import os
from dataclasses import dataclass, field

import numpy as np

import warploom as wl
from warploom.hardware.dtypes import DTYPES
from warploom.interpreter.elements import convert, numpy_dtype

from .strided import from_gpu, stored, to_gpu

LEVELS = ("graph", "tile", "async", "ptx")
THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"

# From the f32 product %x to %y: the extra operand's axes if there is one, the IR, and the same in NumPy.
EPILOGUES = {
    "none": (None, "", lambda x: x),
    "bias": ("n", "%y = arith.addf %x, %extra : f32", lambda x, bias: x + bias),
    "row_scale": ("m", "%y = arith.mulf %x, %extra : f32", lambda x, scale: x * scale[:, None]),
    "relu": (None, "%y = arith.maximumf %x, %zero : f32", lambda x: np.maximum(x, 0)),
    "alpha_beta": (
        "mn",
        """%ax = arith.mulf %x, %alpha : f32
           %bc = arith.mulf %extra, %beta : f32
           %y = arith.addf %ax, %bc : f32""",
        lambda x, c: 0.5 * x - 3 * c,
    ),
}


def _map(domain, axes):
    return f"affine_map<({', '.join(domain)}) -> ({', '.join(axes)})>"


@dataclass(frozen=True)
class Matmul:
    """`a` and `b` give the order of each operand's axes; `dynamic` lists the axes whose extents are `?`."""

    m: int
    n: int
    k: int
    format: str = "bf16"
    result: str = "f32"
    a: str = "mk"
    b: str = "kn"
    dynamic: str = ""
    accumulates: bool = False
    epilogue: str = "none"
    storage: tuple[str, str] = ("dense", "dense")
    options: dict = field(default_factory=dict)

    def __str__(self):
        plain = vars(Matmul(self.m, self.n, self.k))
        changes = {name: value for name, value in vars(self).items() if value != plain[name]}
        changes |= changes.pop("options", {})
        words = [f"{self.m}x{self.n}x{self.k}", *(f"{name}={value}" for name, value in changes.items())]
        return "-".join(words).replace(" ", "").replace("'", "")

    def _operands(self):
        """The name, axes and format of each argument."""
        operands = [("a", self.a, self.format), ("b", self.b, self.format)]
        if self.accumulates:
            operands.append(("initial", "mn", "f32"))
        if axes := EPILOGUES[self.epilogue][0]:
            operands.append(("more", axes, "f32"))
        return operands

    def _type(self, axes, format):
        extents = "".join(f"{'?' if axis in self.dynamic else getattr(self, axis)}x" for axis in axes)
        return f"tensor<{extents}{format}>"

    @property
    def source(self):
        types = {name: self._type(axes, format) for name, axes, format in self._operands()}
        sums, result = self._type("mn", "f32"), self._type("mn", self.result)
        sizes = ", ".join(f"%{axis}" for axis in "mn" if axis in self.dynamic)
        zeros = f"""
            %junk = tensor.empty({sizes}) : {sums}
            %initial = linalg.fill ins(%zero : f32) outs(%junk : {sums}) -> {sums}"""
        extra, formula, _ = EPILOGUES[self.epilogue]
        last = "%y" if formula else "%x"
        if self.result != "f32":
            cast = "fptosi" if self.result.startswith("i") else "extf" if self.result == "f64" else "truncf"
            formula, last = f"{formula}\n%cast = arith.{cast} {last} : f32 to {self.result}", "%cast"
        maps = ", ".join(_map("mn", axes) for axes in ("mn", extra, "mn") if axes)
        inputs = f"%product, %more : {sums}, {types['more']}" if extra else f"%product : {sums}"
        return f"""
          func.func @matmul({", ".join(f"%{name}: {type}" for name, type in types.items())}) -> {result} {{
            %zero = arith.constant 0.0 : f32
            %alpha = arith.constant 0.5 : f32
            %beta = arith.constant -3.0 : f32
            %m_axis = arith.constant {self.a.index("m")} : index
            %n_axis = arith.constant {self.b.index("n")} : index
            %m = tensor.dim %a, %m_axis : {types["a"]}
            %n = tensor.dim %b, %n_axis : {types["b"]}
            {"" if self.accumulates else zeros}
            %product = linalg.generic {{
              indexing_maps = [{", ".join(_map("mnk", axes) for axes in (self.a, self.b, "mn"))}],
              iterator_types = ["parallel", "parallel", "reduction"]
            }} ins(%a, %b : {types["a"]}, {types["b"]}) outs(%initial : {sums}) {{
            ^bb0(%left: {self.format}, %right: {self.format}, %sum: f32):
              %wide_left = arith.extf %left : {self.format} to f32
              %wide_right = arith.extf %right : {self.format} to f32
              %term = arith.mulf %wide_left, %wide_right : f32
              %next = arith.addf %sum, %term : f32
              linalg.yield %next : f32
            }} -> {sums}
            %room = tensor.empty({sizes}) : {result}
            %result = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel"]}}
                ins({inputs}) outs(%room : {result}) {{
            ^bb0(%x: f32, {"%extra: f32, " if extra else ""}%unused: {self.result}):
              {formula}
              linalg.yield {last} : {self.result}
            }} -> {result}
            func.return %result : {result}
          }}"""

    def compile(self, arch="sm_90a"):
        """None is the card's own target."""
        return wl.compile(self.source, arch=arch, **self.options)

    def inputs(self):
        random = np.random.default_rng(0)
        arrays = [
            random.integers(-2, 3, [getattr(self, axis) for axis in axes]).astype(numpy_dtype(DTYPES[format]))
            for _, axes, format in self._operands()
        ]
        return [*map(stored, arrays, self.storage), *arrays[2:]]

    def expected(self, inputs):
        a, b, *rest = (x.astype(np.float32) for x in inputs)
        product = (a if self.a == "mk" else a.T) @ (b if self.b == "kn" else b.T)
        if self.accumulates:
            product += rest.pop(0)
        return convert(EPILOGUES[self.epilogue][2](product, *rest), numpy_dtype(DTYPES[self.result]))


def assert_same(actual, expected, where=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), err_msg=where)


def run(program, inputs, level):
    """At a level of the interpreter, or on the "gpu". The arrays are NumPy's either way."""
    if level != "gpu":
        return program.interpret(*inputs, level=level)
    return from_gpu(program(*map(to_gpu, inputs)))


def check(case, program, levels):
    inputs = case.inputs()
    expected = case.expected(inputs)
    for level in levels:
        assert_same(run(program, inputs, level), expected, f"{case} at {level}")
