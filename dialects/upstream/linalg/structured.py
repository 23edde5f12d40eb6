"""What all structured ops share, and `linalg.generic`, which spells it all out.

A structured op is a nest of loops round a scalar body. Each operand has an indexing map from
the loops to its axes, and the body takes one scalar for each operand and yields one for each
output. A named op is only a shorter spelling: it answers `maps()`, `iterators()` and `body` as
its generic form would, so no pass or interpreter needs to know its name.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from functools import lru_cache
from typing import Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    AffineMapAttr,
    ArrayAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineDimExpr, AffineExpr, AffineMap
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import EffectInstance, IsTerminator, NoMemoryEffect, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ...internals import speed_up
from ..shapes import element_of, listed, shape_of
from ..syntax import (
    parse_ins_and_outs,
    parse_result_types,
    print_ins_and_outs,
    print_result_types,
    tensor_types,
)
from .attributes import Iterator, IteratorAttr


class PureOnTensors(RecursiveMemoryEffect):
    """On tensors an op has only its body's effects; on memrefs it may do anything."""

    @classmethod
    def get_effects(cls, op: Operation) -> AbstractSet[EffectInstance] | None:
        if any(isinstance(type, MemRefType) for type in op.operand_types):
            return None
        return super().get_effects(op)


def verify_destinations(op: Operation, outputs: Sequence[SSAValue]) -> None:
    """Check the rules of every destination-style op, structured or not."""
    if not outputs or not all(isinstance(output.type, TensorType | MemRefType) for output in outputs):
        raise VerifyException("`outs` must hold ranked tensors or memrefs")
    if len({type(t) for t in op.operand_types if isinstance(t, TensorType | MemRefType)}) > 1:
        raise VerifyException("mixes tensors and memrefs; use one kind for all its operands")
    if list(op.result_types) != (expected := tensor_types(outputs)):
        raise VerifyException(
            f"its results are {listed(op.result_types)}, but `outs` gives {listed(expected)}"
        )


class StructuredOp(IRDLOperation, ABC):
    """The base of every op that is a loop nest round a scalar body."""

    res = var_result_def()
    body = region_def("single_block")

    traits = traits_def(PureOnTensors())

    @abstractmethod
    def maps(self) -> tuple[AffineMap, ...]:
        """For each operand, inputs first, the element that each point of the loop nest touches."""

    def iterators(self) -> tuple[Iterator, ...]:
        """For each loop, whether it is parallel or a reduction."""
        written = self.maps()[-1]
        kept = written.used_dims()
        return tuple(Iterator.PARALLEL if d in kept else Iterator.REDUCTION for d in range(written.num_dims))

    def output_count(self) -> int:
        return 1

    @property
    def inputs(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands)[: len(self.operands) - self.output_count()]

    @property
    def outputs(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands)[len(self.operands) - self.output_count() :]

    def loop_sources(self) -> tuple[tuple[SSAValue, int], ...]:
        """For each loop, an operand and an axis that give its extent: a static one if there is one."""
        sources: dict[int, tuple[SSAValue, int]] = {}
        for operand, map in zip(self.operands, self.maps()):
            for axis, expression in enumerate(map.results):
                if isinstance(expression, AffineDimExpr):
                    known, known_axis = sources.setdefault(expression.position, (operand, axis))
                    if shape_of(known.type)[known_axis] == DYNAMIC_INDEX != shape_of(operand.type)[axis]:
                        sources[expression.position] = operand, axis
        loops = range(len(self.iterators()))
        for loop in loops:
            if loop not in sources:
                raise VerifyException(
                    f"nothing gives the extent of loop d{loop}; index some axis by it alone"
                )
        return tuple(sources[loop] for loop in loops)

    def verify_(self) -> None:
        verify_destinations(self, self.outputs)
        self.verify_maps()
        self._verify_body()
        extents = [shape_of(operand.type)[axis] for operand, axis in self.loop_sources()]
        if problem := self.misfit(extents, [shape_of(type) for type in self.operand_types]):
            raise VerifyException(problem)

    def misfit(self, extents: Sequence[int], shapes: Sequence[Sequence[int]]) -> str | None:
        """The reason why operands of these shapes do not fit loops of these extents, or None if they do."""
        for number, (map, shape) in enumerate(zip(self.maps(), shapes)):
            for axis, (expression, extent) in enumerate(zip(map.results, shape)):
                if extent != DYNAMIC_INDEX and (problem := _overrun(expression, extent, extents)):
                    operand = f"operand {number} ({self.operands[number].type})"
                    return f"mismatched shapes: axis {axis} of {operand} has extent {extent}, but {problem}"
        return None

    def verify_maps(self) -> None:
        maps = self.maps()
        if len(maps) != len(self.operands):
            raise VerifyException(
                f"has {len(maps)} indexing maps for {len(self.operands)} operands; give one each"
            )
        loops = len(self.iterators())
        for number, (map, type) in enumerate(zip(maps, self.operand_types)):
            if map.num_dims != loops or map.num_symbols:
                raise VerifyException(
                    f"indexing map {number} must take the op's {loops} loops, and no symbols"
                )
            if len(map.results) != len(shape_of(type)):
                raise VerifyException(f"operand {number} is {type}, but must have rank {len(map.results)}")

    def _verify_body(self) -> None:
        block = self.body.block
        if list(block.arg_types) != (elements := [element_of(type) for type in self.operand_types]):
            raise VerifyException(
                f"its body takes {listed(block.arg_types)}, but the operands hold {listed(elements)}"
            )
        if not isinstance(end := block.last_op, YieldOp):
            raise VerifyException("its body must end in linalg.yield")
        if list(end.operand_types) != (wanted := elements[len(self.inputs) :]):
            raise VerifyException(
                f"its body yields {listed(end.operand_types)}, but `outs` holds {listed(wanted)}"
            )


def is_linear(expression: AffineExpr) -> bool:
    """Whether the expression has no division and no remainder."""
    for part in expression.dfs():
        if isinstance(part, AffineBinaryOpExpr) and part.kind not in (
            AffineBinaryOpKind.Add,
            AffineBinaryOpKind.Mul,
        ):
            return False
    return True


def _overrun(expression: AffineExpr, extent: int, loops: Sequence[int]) -> str | None:
    """How an index fails to fit an axis of this extent, if it is known to."""
    if type(expression) is AffineDimExpr:
        given = loops[expression.position]
        return None if given in (extent, DYNAMIC_INDEX) else f"another operand gives its loop {given}"
    if (
        0 in loops
        or not is_linear(expression)
        or any(loops[x] == DYNAMIC_INDEX for x in expression.used_dims())
    ):
        return None
    low, high = _span(expression, loops)
    return f"is indexed from {low} to {high}" if low < 0 or high >= extent else None


def _span(expression: AffineExpr, extents: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest value of a linear expression over the loops."""
    origin = [0] * len(extents)
    low = high = base = expression.eval(origin, [])
    for loop in expression.used_dims():
        reach = expression.eval([*origin[:loop], extents[loop] - 1, *origin[loop + 1 :]], []) - base
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


def take_properties(op: Operation, attributes: dict[str, Attribute]) -> None:
    """Sort the entries of one dictionary, as upstream's custom forms have, into properties and attributes."""
    assert isinstance(op, IRDLOperation)
    known = op.get_irdl_definition().properties
    for name, value in attributes.items():
        (op.properties if name in known else op.attributes)[name] = value


@lru_cache(1024)
def _loop_properties(maps: tuple[AffineMap, ...], iterators: tuple[Iterator, ...]) -> dict[str, Attribute]:
    return {
        "indexing_maps": ArrayAttr(map(AffineMapAttr, maps)),
        "iterator_types": ArrayAttr(map(IteratorAttr, iterators)),
    }


@speed_up
@irdl_op_definition
class GenericOp(StructuredOp):
    """A loop nest with its maps, iterators and body written out.

    %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
                         iterator_types = ["parallel", "reduction"]}
        ins(%x : tensor<4x8xf32>) outs(%init : tensor<4xf32>) {
    ^bb0(%element: f32, %sum: f32):
      %next = arith.addf %sum, %element : f32
      linalg.yield %next : f32
    } -> tensor<4xf32>
    """

    name = "linalg.generic"

    ins = var_operand_def()
    outs = var_operand_def()
    indexing_maps = prop_def(ArrayAttr[AffineMapAttr])
    iterator_types = prop_def(ArrayAttr[IteratorAttr])
    doc = opt_prop_def(StringAttr)
    library_call = opt_prop_def(StringAttr)

    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def __init__(
        self,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        body: Region,
        maps: Sequence[AffineMap],
        iterators: Sequence[Iterator],
    ) -> None:
        super().__init__(
            operands=[inputs, outputs],
            result_types=[tensor_types(outputs)],
            properties=_loop_properties(tuple(maps), tuple(iterators)),
            regions=[body],
        )

    def maps(self) -> tuple[AffineMap, ...]:
        return tuple(map.data for map in self.indexing_maps)

    def iterators(self) -> tuple[Iterator, ...]:
        return tuple(iterator.data for iterator in self.iterator_types)

    def output_count(self) -> int:
        return len(self.outs)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        traits = parser.parse_attribute()
        entries = dict(getattr(traits, "data", ())) if traits.name == "dictionary" else {}
        iterators = entries.get("iterator_types")
        if "indexing_maps" not in entries or not isinstance(iterators, ArrayAttr):
            parser.raise_error("expected `{indexing_maps = [...], iterator_types = [...]}`", start)
        names = [str(getattr(iterator, "data", None)) for iterator in iterators]
        if not all(name in list(Iterator) for name in names):
            parser.raise_error('each iterator type must be "parallel" or "reduction"', start)
        entries["iterator_types"] = ArrayAttr(IteratorAttr(Iterator(name)) for name in names)
        inputs, outputs = parse_ins_and_outs(parser, needs_outs=False)
        if parser.parse_optional_keyword("attrs"):
            parser.parse_punctuation("=")
            entries |= parser.parse_optional_attr_dict()
        body = parser.parse_region()
        op = cls.build(operands=[inputs, outputs], result_types=[parse_result_types(parser)], regions=[body])
        take_properties(op, entries)
        return op

    def print(self, printer: Printer) -> None:
        traits = {
            "indexing_maps": self.indexing_maps,
            "iterator_types": ArrayAttr(StringAttr(str(iterator)) for iterator in self.iterators()),
            "doc": self.doc,
            "library_call": self.library_call,
        }
        printer.print_op_attributes({name: value for name, value in traits.items() if value is not None})
        print_ins_and_outs(printer, self.inputs, self.outputs)
        if self.attributes:
            printer.print_string(" attrs =")
            printer.print_op_attributes(self.attributes)
        printer.print_string(" ")
        printer.print_region(self.body)
        print_result_types(printer, self.result_types)


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Ends a structured op's body with the new element of each output."""

    name = "linalg.yield"

    traits = traits_def(IsTerminator(), Pure())


@irdl_op_definition
class IndexOp(IRDLOperation):
    """The position along one loop of the structured op that encloses it."""

    name = "linalg.index"

    dim = prop_def(IntegerAttr[I64])
    result = result_def(IndexType)

    traits = traits_def(NoMemoryEffect())
    assembly_format = "$dim attr-dict `:` type($result)"

    def __init__(self, dim: int) -> None:
        super().__init__(properties={"dim": IntegerAttr(dim, i64)}, result_types=[IndexType()])

    def verify_(self) -> None:
        nest = self.parent_op()
        while nest is not None and not isinstance(nest, StructuredOp):
            nest = nest.parent_op()
        if nest is None:
            raise VerifyException("has no meaning outside the body of a linalg op")
        if not 0 <= self.dim.value.data < (loops := len(nest.iterators())):
            raise VerifyException(f"names loop {self.dim.value.data}, but {nest.name} has {loops}")
