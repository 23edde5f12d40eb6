"""Nodes of an FX graph as a function in `graph` IR."""

import operator
import re
from collections.abc import Sequence
from functools import partial, reduce
from itertools import takewhile
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._sympy import functions
from xdsl.dialects import cf
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr

from ...errors import CompileError
from ..graph_builder.graph import Graph, Size
from ..graph_builder.scalars import compare
from ..graph_builder.tensor import Tensor, as_tensor, extent
from . import arithmetic, layers, shaping  # noqa: F401 (they fill the table)
from .table import DTYPES, RULES, Result, Unsupported

_SIZE_FUNCTIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    (sympy.Max, functions.Max): "max",
    (sympy.Min, functions.Min): "min",
    functions.FloorDiv: "floordiv",
}
_REAL_FUNCTIONS = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    (sympy.Pow, functions.FloatPow): operator.pow,
    (functions.IntTrueDiv, functions.FloatTrueDiv): operator.truediv,
}


def example(node: Node) -> Any:
    """What the node gives: a fake tensor, a symbolic number, or a sequence of those."""
    return node.meta.get("val")


def expression(size: int | torch.SymInt | torch.SymFloat) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the outermost to the contiguous one."""
    strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in tensor.stride()]
    # Axes of extent 1 and broadcast ones have no place in memory, so they keep the one that they have.
    placed = [axis for axis, size in enumerate(tensor.shape) if expression(size) != 1 and strides[axis]]
    by_stride = iter(sorted(placed, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in placed else axis for axis in range(tensor.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _location(node: Node) -> FileLineColLoc:
    """The line of the model that a node came from."""
    *_, (file, line) = [
        ("<torch.compile>", 0),
        *re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""),
    ]
    return FileLineColLoc(StringAttr(file), IntAttr(int(line)), IntAttr(1))


class Translation:
    """Every tensor with a symbol as an extent gets the same value for it, so fusion sees one axis."""

    def __init__(self, symbols: Sequence[sympy.Basic], inputs: Sequence[Node]) -> None:
        """The function takes an empty tensor of shape (symbol, 0) for each of `symbols`, then the inputs."""
        self.graph = Graph()
        self.sizes: dict[sympy.Basic, Size] = {}
        self.values: dict[Node, Any] = {}
        for symbol in symbols:
            self.sizes[symbol] = self.graph.parameter([None, 0], DTYPES[torch.bool])[1][0]
        parameters = [self._parameter(example(node)) for node in inputs]
        for node, parameter in zip(inputs, parameters):
            sizes = [self.size(expression(size)) for size in example(node).shape]
            for given, wanted in zip(parameter.sizes, sizes):
                if given is not wanted and not isinstance(given, int):
                    self.graph.insert(
                        cf.AssertOp(compare(self.graph, "eq", given, wanted), "mismatched shapes")
                    )
            self.values[node] = Tensor(self.graph, parameter.value, sizes, parameter.dtype)

    def _parameter(self, tensor: torch.Tensor) -> Tensor:
        """It comes with its axes in the order of its memory, since row-major arrays are the fastest."""
        dtype, order = self._dtype(tensor), memory_order(tensor)
        extents = [expression(tensor.shape[axis]) for axis in order]
        value, sizes = self.graph.parameter([int(x) if x.is_Integer else None for x in extents], dtype)
        for symbol, size in zip(extents, sizes):
            if symbol.is_Symbol:
                self.sizes.setdefault(symbol, size)
        given = Tensor(self.graph, value, sizes, dtype)
        return given if order == sorted(order) else given.transpose(inverse(order))

    @staticmethod
    def _dtype(tensor: torch.Tensor) -> Any:
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
            raise Unsupported(f"there are no tensors of {tensor.dtype} and {tensor.layout}")
        return DTYPES[tensor.dtype]

    def size(self, formula: Any) -> Size:
        if formula.is_Integer:
            return int(formula)
        if formula not in self.sizes:
            name = next((name for kind, name in _SIZE_FUNCTIONS.items() if isinstance(formula, kind)), None)
            parts = formula.args
            if isinstance(formula, sympy.Pow) and formula.exp.is_Integer and formula.exp > 0:
                name, parts = "mul", [formula.base] * int(formula.exp)
            if isinstance(formula, functions.Mod | functions.PythonMod):
                name, parts = "sub", [parts[0], functions.FloorDiv(*parts) * parts[1]]
            if name is None:
                raise Unsupported(f"a size is {formula}")
            self.sizes[formula] = reduce(partial(self.graph.size, name), map(self.size, parts))
        return self.sizes[formula]

    def real(self, formula: Any) -> Any:
        """A float that follows from sizes, such as attention's scale, as a tensor with no axes."""
        if formula.is_Number:
            return float(formula)
        if formula.is_integer:
            return as_tensor(self.graph, extent(self.graph, self.size(formula)), DTYPES[torch.float64])
        parts = list(map(self.real, formula.args))
        if isinstance(formula, functions.ToFloat):
            return parts[0]
        if isinstance(formula, functions.OpaqueUnaryFn_sqrt):
            return np.sqrt(parts[0])
        function = next((x for kind, x in _REAL_FUNCTIONS.items() if isinstance(formula, kind)), None)
        if function is None:
            raise Unsupported(f"an argument is {formula}, known only at run time")
        if function is operator.pow and isinstance(parts[1], float) and abs(parts[1]) == 0.5:
            return np.sqrt(parts[0]) if parts[1] > 0 else 1 / np.sqrt(parts[0])
        return reduce(function, parts)

    def _argument(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        if isinstance(number := example(node), torch.SymFloat):
            return self.real(expression(number))
        if not isinstance(number, int | torch.SymInt):
            raise Unsupported(f"an argument is a {type(number).__name__}, known only at run time")
        return extent(self.graph, self.size(expression(number)))

    def add(self, node: Node) -> None:
        last, location = self.graph.block.last_op, _location(node)
        self._translate(node)
        for op in takewhile(lambda op: op is not last, reversed(self.graph.block.ops)):
            for nested in op.walk():
                nested.location = location

    def _translate(self, node: Node) -> None:
        arguments: Any = map_arg(node.args, self._argument)
        keywords: Any = map_arg(node.kwargs, self._argument)
        if node.target is operator.getitem:
            parts, position = arguments
            if position >= len(parts) or parts[position] is None:
                raise Unsupported(f"its result number {position} is used")
            self.values[node] = parts[position]
            return
        first = example(node) if is_tensor(node) else example(node)[0]
        result = Result(self.graph, self._dtype(first), [self.size(expression(size)) for size in first.shape])
        try:
            value = RULES[node.target](result, *arguments, **keywords)
        except (CompileError, OverflowError) as error:
            raise Unsupported(str(error).split(": ", 1)[-1]) from None
        if isinstance(value, Tensor):
            value = Tensor(self.graph, value.astype(result.dtype).value, result.sizes, result.dtype)
        self.values[node] = value

    def finish(self, outputs: Sequence[Node]) -> ModuleOp:
        """Each result's memory is in the order that PyTorch expects, since later views rely on that."""
        results = [self.values[node].transpose(memory_order(example(node))) for node in outputs]
        return self.graph.finish("forward", [result.value for result in results])
