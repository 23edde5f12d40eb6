"""The function being built, and the one op that does nearly all its work: a `linalg.generic`."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import arith, bufferization, func, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    FileLineColLoc,
    IntAttr,
    MemRefType,
    ModuleOp,
    StringAttr,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.rewriter import InsertPoint

from ...dialects.builder import FOLDS, INDEX, Builder, integer_of
from ...dialects.internals import block_of, create
from ...dialects.levels import LIKELY
from ...dialects.upstream import constants, linalg
from ...dialects.upstream.shapes import element_of
from ...errors import CompileError
from ..language.dtypes import as_dtype
from ..language.trace import UnlocatedError

Size = int | SSAValue
"""An extent: a number, or an `index` value if it is known only at run time."""
Axes = Sequence[int | AffineExpr]
"""How a loop nest indexes an operand: for each axis, a loop's number or an expression."""


def caller() -> FileLineColLoc:
    """The innermost line being run outside this package and NumPy."""
    frame = sys._getframe()
    ours = (str(__package__), "numpy.", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame = frame.f_back
    return _location(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(1024)
def _location(code: CodeType, file: str, instruction: int) -> FileLineColLoc:
    """Code objects of different files can be equal."""
    line, _, column, _ = next(islice(code.co_positions(), instruction // 2, None))
    return FileLineColLoc(StringAttr(file), IntAttr(line or code.co_firstlineno), IntAttr((column or 0) + 1))


@contextmanager
def refusals(graph: "GraphBuilder", action: str) -> Iterator[None]:
    """Give the user's line to the ops built inside, and to the errors that NumPy would raise for arrays."""
    place = graph.location = caller()
    try:
        if graph.finished:
            raise ValueError("this tensor belongs to a trace that has ended; pass it in as an argument")
        yield
    except (TypeError, ValueError, IndexError, OverflowError, UnlocatedError) as error:
        line = f"{place.filename.data}:{place.line.data}:{place.column.data}"
        raise CompileError(f"{line}: {action}: {error}") from None


@cache
def element(dtype: np.dtype) -> Attribute:
    return as_dtype(dtype).element


def folded(size: Size) -> Size:
    known = integer_of(size) if isinstance(size, SSAValue) else size
    return size if known is None else known


def tensor_type(sizes: Sequence[Size], dtype: np.dtype) -> TensorType:
    return _tensor_type(tuple(size if isinstance(size, int) else DYNAMIC_INDEX for size in sizes), dtype)


@lru_cache(1024)
def _tensor_type(shape: tuple[int, ...], dtype: np.dtype) -> TensorType:
    return TensorType(element(dtype), shape)


class Output(NamedTuple):
    dtype: np.dtype
    initial: float | None = None
    """What a reduction starts from."""


class GraphBuilder(Builder):
    def __init__(self) -> None:
        self.block, self.finished = Block(), False
        self.likely: list[int] = []
        """The likely value of each `?` in the parameters, if the front end knows them."""
        self._shared: dict[Hashable, SSAValue] = {}
        """The index constants, shapes and destinations so far. They would be half of a model's ops."""
        super().__init__(InsertPoint.at_end(self.block))

    def _once(self, key: Hashable, make: Callable[[], SSAValue]) -> SSAValue:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def constant(self, value: float, type: Attribute = INDEX) -> SSAValue:
        make = partial(super().constant, value, type)
        return self._once(value, make) if type is INDEX else make()

    def shape(self, sizes: Sequence[Size]) -> SSAValue:
        """The sizes as a tensor, which is how `tensor.reshape` takes them."""

        def make() -> SSAValue:
            type = TensorType(INDEX, [len(sizes)])
            return self.value(tensor.FromElementsOp.create(operands=self.indices(sizes), result_types=[type]))

        return self._once(tuple(sizes), make)

    def argument(self, type: Attribute) -> SSAValue:
        value = self.block.insert_arg(type, len(self.block.args))
        value.name_hint = f"arg{value.index}"
        return value

    def parameter(
        self, shape: Sequence[int | None], dtype: np.dtype, written: bool = False
    ) -> tuple[SSAValue, list[Size]]:
        """One that is `written` is a memref, and this gives the tensor that it holds at first."""
        extents = [DYNAMIC_INDEX if extent is None else extent for extent in shape]
        value = self.argument((MemRefType if written else TensorType)(element(dtype), extents))
        value = self.value(bufferization.ToTensorOp(value, restrict=True)) if written else value
        return value, [
            self.value(tensor.DimOp(value, self.constant(axis))) if extent is None else extent
            for axis, extent in enumerate(shape)
        ]

    def overwrite(self, parameter: SSAValue, new: SSAValue) -> None:
        """Have the memref behind a written parameter hold another tensor."""
        assert isinstance(parameter.owner, bufferization.ToTensorOp)
        self.insert(
            bufferization.MaterializeInDestinationOp.build(
                operands=[new, parameter.owner.memref], result_types=[[]], properties={"writable": UnitAttr()}
            )
        )

    def finish(self, name: str, results: Sequence[SSAValue]) -> ModuleOp:
        self.insert(func.ReturnOp(*results))
        self.finished = True
        signature = (self.block.arg_types, [result.type for result in results])
        module = ModuleOp([function := func.FuncOp(name, signature, Region(self.block))])
        if any(self.likely):
            function.attributes[LIKELY] = DenseArrayBase.from_list(i64, self.likely)
        module.location = function.location = self.location
        return module

    def inside(self, block: Block) -> Builder:
        return Builder(InsertPoint.at_end(block), self.location)

    def size(self, function: str, left: Size, right: Size) -> Size:
        """Arithmetic on extents."""
        if isinstance(left, int) and isinstance(right, int):
            return FOLDS[function](left, right)
        if function == "floordiv":
            return self.value(arith.FloorDivSIOp(self.operand(left), self.operand(right)))
        return folded(self.apply(function, left, right))

    def array(self, array: np.ndarray) -> SSAValue:
        type = tensor_type(array.shape, array.dtype)
        if array.size == 1:  # So that it can be folded into the bodies that use it.
            return self.filled(array.shape, Output(array.dtype, array.item()))
        return self.value(arith.ConstantOp(constants.from_bytes(type, array.tobytes())))

    def filled(self, sizes: Sequence[Size], output: Output) -> SSAValue:
        dynamic = [size for size in sizes if isinstance(size, SSAValue)]
        empty = self.value(
            create(tensor.EmptyOp, dynamic, [tensor_type(sizes, output.dtype)], {}, self.location)
        )
        if output.initial is None:
            return empty
        return self.value(
            linalg.named("fill", [self.constant(output.initial, element(output.dtype))], [empty])
        )

    def nest(
        self,
        sizes: Sequence[Size],
        inputs: Sequence[tuple[SSAValue, Axes]],
        outputs: Sequence[Output],
        body: Callable[..., Any],
        kept: Sequence[int] | None = None,
    ) -> Sequence[SSAValue]:
        """Loops of these sizes, whose outputs have an axis for each loop in `kept` (by default, all).

        `body` gets a `Builder`, the inputs' elements and the outputs' old ones, and returns the new ones.
        """
        loops = range(len(sizes))
        kept = loops if kept is None else kept
        shape = tuple(sizes[loop] for loop in kept)
        destinations = [
            self._once((shape, x.dtype, repr(x.initial), number), partial(self.filled, shape, x))
            for number, x in enumerate(outputs)
        ]
        operands = [*inputs, *((destination, kept) for destination in destinations)]
        block = block_of([element_of(value.type) for value, _ in operands])
        inside = self.inside(block)
        inside.insert(create(linalg.YieldOp, body(inside, *block.args), (), {}, self.location))
        properties = _properties(len(sizes), tuple(kept), len(outputs), *(tuple(axes) for _, axes in inputs))
        values, types = [value for value, _ in operands], [value.type for value in destinations]
        generic = create(linalg.GenericOp, values, types, dict(properties), self.location)
        generic.add_region(Region(block))
        return self.insert(generic).results


@lru_cache(1024)
def _properties(loops: int, kept: tuple[int, ...], outputs: int, *inputs: Axes) -> dict[str, Attribute]:
    """Those of a `linalg.generic`, which take much longer to make than the op."""
    maps = [
        AffineMap(loops, 0, tuple(AffineExpr.dimension(x) if isinstance(x, int) else x for x in axes))
        for axes in (*inputs, *[kept] * outputs)
    ]
    kinds = [linalg.Iterator.PARALLEL if x in kept else linalg.Iterator.REDUCTION for x in range(loops)]
    values = Block(arg_types=[TensorType(i64, ())] * len(maps)).args
    return linalg.GenericOp(values[: len(inputs)], values[len(inputs) :], Region(), maps, kinds).properties
