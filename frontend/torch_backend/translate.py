"""Nodes of an FX graph as a function in `graph` IR."""

import operator
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence, Set
from functools import partial, reduce
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._sympy import functions
from xdsl.dialects import cf
from xdsl.dialects.builtin import (
    FileLineColLoc,
    IndexType,
    IntAttr,
    ModuleOp,
    StringAttr,
    TensorType,
    f64,
    i64,
)
from xdsl.ir import Attribute, SSAValue

from ...dialects.location import NAME
from ...errors import CompileError
from ..graph_builder.arithmetic import with_signedness
from ..graph_builder.graph import GraphBuilder, Output, Size, element
from ..graph_builder.scalars import cast, compare
from ..graph_builder.tensor import SymbolicTensor, extent
from ..model import SEED_WORDS
from . import arithmetic, gradients, grouped, layers, pooling, random, reductions, scatters, shaping, sorting  # noqa: F401 (they fill the table)
from .symbols import example, expression, inverse, is_tensor, memory_order, tensors_of
from .table import RULES, TORCH_DTYPES, ResultMetadata, Unsupported, converted

_SIZE_FUNCTIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    (sympy.Max, functions.Max): "max",
    (sympy.Min, functions.Min): "min",
    functions.FloorDiv: "floordiv",
}
_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_GENERATED = "<eval_with_key>"  # What FX calls the files of its own code.
_PLUMBING = {"torch", "contextlib", str(__package__).partition(".")[0]}
_VARIABLE = re.compile(r"\b[LG]\[[^]]*]")  # TorchDynamo's paths begin with one, such as L['self'].


class SymbolicScalar(NamedTuple):
    """A parameter whose value the caller works out from symbolic integers."""

    formula: Any
    is_extent: bool
    """Whether it comes as an empty tensor of shape (value, 0), which tells the compiler its range."""
    is_seed: bool = False
    """Whether random words come in its place."""


def location_of(node: Node) -> FileLineColLoc:
    """The user's line that a node came from.

    TorchDynamo records no frames inside PyTorch. So an op in a model made of `torch.nn` modules alone
    has no line of its own, and gets the one that is calling the model.
    """
    traced = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    places = [place for place in reversed(traced) if not place[0].startswith((_PYTORCH, _GENERATED))] or (
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
    )
    file, line = next(iter(places), ("<torch.compile>", 0))
    return FileLineColLoc(StringAttr(file), IntAttr(int(line)), IntAttr(1))


def name_of(node: Node) -> str:
    """The op as the user called it, before it was decomposed."""
    return str(node.meta.get("original_aten") or node.target).removesuffix(".default")


def _path(node: Node) -> StringAttr:
    """For kernels' names: the innermost module that ran a node, and the function that it called."""
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = _VARIABLE.sub("", modules[-1]) if modules else ""
    calls = (
        [called for _, called in node.meta.get("source_fn_stack") or ()] or node.meta.get("torch_fn") or ()
    )
    called = (
        getattr(calls[-1], "__name__", calls[-1])
        if calls
        else name_of(node).removeprefix("aten.").split(".")[0]
    )
    words = [x for x in re.findall(r"[\w]+", path) if x not in ("_modules", "getattr", "slice", "None")]
    return StringAttr(".".join([*words, str(called).rpartition(".")[2]]))


class Translation:
    """Every tensor with a symbol as an extent gets the same value for it, so fusion sees one axis."""

    def __init__(
        self,
        inputs: Sequence[Node],
        extents: Mapping[Any, int],
        written: Set[Node] = frozenset(),
        by_value: Set[Node] = frozenset(),
    ) -> None:
        """The function takes the inputs, then `numbers`. `extents` has the sizes of tensors, each
        with its likely value. An input that is passed `by_value` is a Python float in a tensor.
        """
        self.graph, self.extents = GraphBuilder(), extents
        self.sizes: dict[sympy.Basic, Size] = {}
        self.values: dict[Node, Any] = {}
        self.numbers: list[SymbolicScalar] = []
        self.seed: SymbolicTensor | None = None
        self.draws = count()
        self.arrays: dict[Node, SSAValue] = {}
        self.results: dict[Node, SSAValue] = {}
        parameters = [
            self._by_value(node) if node in by_value else self._parameter(node, node in written)
            for node in inputs
        ]
        if by_value >= set(inputs):  # With no array at all, a program could not tell which device to run on.
            self._extent(sympy.Integer(0))
        for node, parameter in zip(inputs, parameters):
            sizes = [self.size(expression(size)) for size in example(node).shape]
            for given, wanted in zip(parameter.sizes, sizes):
                if given is not wanted and not isinstance(given, int):
                    self.graph.insert(
                        cf.AssertOp(compare(self.graph, "eq", given, wanted), "mismatched shapes")
                    )
            self.values[node] = SymbolicTensor(self.graph, parameter.value, sizes, parameter.dtype)

    def _parameter(self, node: Node, written: bool) -> SymbolicTensor:
        """It comes with its axes in the order of its memory, since row-major arrays are the fastest."""
        tensor = example(node)
        dtype, order = self._dtype(tensor), memory_order(tensor)
        extents = [expression(tensor.shape[axis]) for axis in order]
        stored = _UINT8 if tensor.dtype == torch.uint8 else dtype
        value, sizes = self.graph.parameter(
            [int(x) if x.is_Integer else None for x in extents], stored, written
        )
        self.arrays[node] = value
        self.graph.likely += [self.extents.get(x, 0) for x in extents if not x.is_Integer]
        for symbol, size in zip(extents, sizes):
            if symbol.is_Symbol:
                self.sizes.setdefault(symbol, size)
        given = SymbolicTensor(self.graph, value, sizes, stored)
        given = with_signedness(given, _INT8).astype(dtype) & 255 if stored == _UINT8 else given
        return given if order == sorted(order) else given.transpose(inverse(order))

    def _extent(self, formula: Any) -> Size:
        self.numbers.append(SymbolicScalar(formula, is_extent=True))
        self.graph.likely.append(self.extents.get(formula, 0))
        return self.graph.parameter([None, 0], TORCH_DTYPES[torch.bool])[1][0]

    def _seed(self) -> tuple[SymbolicTensor, int]:
        if self.seed is None:
            self.numbers.append(SymbolicScalar(sympy.Integer(0), is_extent=False, is_seed=True))
            dtype = TORCH_DTYPES[torch.int64]
            self.seed = SymbolicTensor(self.graph, *self.graph.parameter([SEED_WORDS], dtype), dtype)
        return self.seed, next(self.draws)

    def _scalar(self, formula: Any, type: Attribute) -> SSAValue:
        self.numbers.append(SymbolicScalar(formula, is_extent=False))
        return self.graph.argument(type)

    @staticmethod
    def _dtype(tensor: torch.Tensor) -> Any:
        if tensor.dtype not in TORCH_DTYPES or tensor.layout != torch.strided or tensor.is_nested:
            raise Unsupported(f"there are no tensors of {tensor.dtype} and {tensor.layout}")
        return TORCH_DTYPES[tensor.dtype]

    def size(self, formula: Any) -> Size:
        """Arithmetic on extents is spelled out, so that the compiler can relate shapes to one another."""
        if formula.is_Integer:
            return int(formula)
        if formula not in self.sizes:
            name = next((name for kind, name in _SIZE_FUNCTIONS.items() if isinstance(formula, kind)), None)
            parts = formula.args
            if isinstance(formula, sympy.Pow) and formula.exp.is_Integer and formula.exp > 0:
                name, parts = "mul", [formula.base] * int(formula.exp)
            if isinstance(formula, functions.Mod | functions.PythonMod):
                name, parts = "sub", [parts[0], functions.FloorDiv(*parts) * parts[1]]
            if name and all(part.is_integer for part in parts):
                self.sizes[formula] = reduce(partial(self.graph.size, name), map(self.size, parts))
            elif formula in self.extents:
                self.sizes[formula] = self._extent(formula)
            else:
                return self._integer(formula)
        return self.sizes[formula]

    def _integer(self, formula: Any) -> Size:
        """Python works it out, so it may be negative, and its terms of any size."""
        if formula not in self.sizes:
            self.sizes[formula] = cast(self.graph, self._scalar(formula, i64), IndexType())
        return self.sizes[formula]

    def _argument(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        if not isinstance(number := example(node), int | float | torch.SymInt | torch.SymFloat):
            raise Unsupported(f"an argument is a {type(number).__name__}, known only at run time")
        if isinstance(number, int | float):
            return number
        formula = expression(number)
        if isinstance(number, torch.SymInt):
            is_size = formula in self.extents or formula.free_symbols <= self.extents.keys()
            return extent(self.graph, self.size(formula) if is_size else self._integer(formula))
        if formula.is_Number:
            return float(formula)
        return self._boxed(self._scalar(formula, f64), TORCH_DTYPES[torch.float64])

    def _by_value(self, node: Node) -> SymbolicTensor:
        dtype = self._dtype(example(node))
        return self._boxed(self.graph.argument(element(dtype)), dtype)

    def _boxed(self, scalar: SSAValue, dtype: np.dtype) -> SymbolicTensor:
        (value,) = self.graph.nest([], [], [Output(dtype)], lambda *_: [scalar])
        return SymbolicTensor(self.graph, value, (), dtype)

    def add(self, node: Node) -> None:
        last, location, path = self.graph.block.last_op, location_of(node), _path(node)
        self._translate(node)
        for op in takewhile(lambda op: op is not last, reversed(self.graph.block.ops)):
            if any(isinstance(type, TensorType) for type in op.result_types):
                op.attributes[NAME] = path
            for nested in op.walk():
                nested.location = location

    def _translate(self, node: Node) -> None:
        arguments: Any = map_arg(node.args, self._argument)
        keywords: Any = map_arg(node.kwargs, self._argument)
        if node.target is operator.getitem:
            parts, position = arguments
            if position >= len(parts) or parts[position] is None:
                raise Unsupported(f"its result number {position} is used")
            part: Any = parts[position]
            self.values[node] = _conformed(
                part if isinstance(part, SymbolicTensor) else part(), self._result(node)
            )
            return
        result = self._result(node)
        try:
            with np.errstate(over="ignore"):
                if is_tensor(node) and 0 in result.sizes:
                    value = arithmetic.filled(result, 0)
                else:
                    value = RULES[node.target](result, *arguments, **keywords)
        except (CompileError, OverflowError) as error:
            raise Unsupported(str(error).split(": ", 1)[-1]) from None
        self.values[node] = _conformed(value, result) if isinstance(value, SymbolicTensor) else value
        if node.target is torch.ops.aten.copy_.default:
            self.write(node.all_input_nodes[0], node)

    def keep(self, node: Node) -> None:
        """Have a result's later readers read it as it is stored, so that it needs no second array."""
        self.results[node] = stored = self._stored(node, example(node))
        x, order = self.values[node], memory_order(example(node))
        if example(node).dtype != torch.uint8:
            sizes = [x.sizes[axis] for axis in order]
            self.values[node] = SymbolicTensor(self.graph, stored, sizes, x.dtype).transpose(inverse(order))

    def write(self, target: Node, new: Node) -> None:
        """Have an input that is `written` hold a node's value once the function ends."""
        self.graph.overwrite(self.arrays[target], self._stored(new, example(target)))

    def _stored(self, node: Node, layout: torch.Tensor) -> SSAValue:
        """With its memory in the order that PyTorch expects, since later views rely on that."""
        x = self.values[node].transpose(memory_order(layout))
        return (with_signedness(x.astype(_INT8), _UINT8) if layout.dtype == torch.uint8 else x).value

    def _result(self, node: Node) -> ResultMetadata:
        first = tensors_of(node)[0]
        sizes = [self.size(expression(size)) for size in first.shape]
        return ResultMetadata(self.graph, self._dtype(first), sizes, name_of(node), node, self._seed)

    def finish(self, outputs: Sequence[Node]) -> ModuleOp:
        results = [self.results.get(node) or self._stored(node, example(node)) for node in outputs]
        return self.graph.finish("forward", results)


def _conformed(value: SymbolicTensor, result: ResultMetadata) -> SymbolicTensor:
    """With the type and the very sizes that PyTorch traced, so that its readers agree on them."""
    if [isinstance(x, int) and x for x in value.sizes] != [isinstance(x, int) and x for x in result.sizes]:
        value = value.reshape(result.shape)
    return SymbolicTensor(
        value.graph, converted(value, result.traced.dtype).value, result.sizes, result.dtype
    )
