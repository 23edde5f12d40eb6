"""Reductions and scans: with a named function, or with any associative function that a region computes."""

from collections.abc import Sequence

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure

from ..definition import Number, Op, Word, define, flag, number_or, require, require_choice
from .compute import ElementwiseOp, function_of
from .functions import COMBINERS, FUNCTIONS
from .types import RegType, dtype_of, element_of, is_scalar, shape_of, with_element


class FoldOp(Op):
    """A reduction or a scan with one of COMBINERS."""

    function = prop_def(Word)
    source = operand_def(RegType)
    axis = prop_def(Number)
    result = result_def(RegType)
    traits = traits_def(Pure())

    @property
    def sources(self) -> Sequence[SSAValue]:
        return (self.source,)

    def verify_fold(self, extent: int | None) -> None:
        require_choice(self.function, COMBINERS)
        source, result, axis = RegType.of(self.source), RegType.of(self.result), self.axis.data
        dtype = dtype_of(source)
        require(
            dtype.kind in FUNCTIONS[self.function.data].kinds,
            f"has no `{self.function.data}` on {dtype.name}",
        )
        require(axis < source.rank, f"needs an axis below {source.rank}")
        shape = (*source.shape[:axis], extent or source.shape[axis], *source.shape[axis + 1 :])
        require(
            (result.shape, result.element) == (shape, source.element),
            f"gives {RegType(shape, source.element)}",
        )


@define
class ReduceOp(FoldOp):
    """Reduce along one axis, in any order. The axis stays, with extent 1.

    With `groups G every S`, the axis keeps G partial results instead, and element j goes into result
    `j / S % G`. This leaves one digit of a layout unreduced. At the `async` level, a reduction never crosses
    warps.

        %sums = tile.reduce add %shifted axis 1 : !tile.reg<64x1xf32>
    """

    name = "tile.reduce"
    groups = opt_prop_def(Number)
    every = opt_prop_def(Number)
    assembly_format = "$function $source `axis` $axis (`groups` $groups^ `every` $every)? `:` type($result)"

    def __init__(self, function: str, source: SSAValue, axis: int, groups: int = 1, every: int = 1) -> None:
        type = RegType.of(source)
        shape = (*type.shape[:axis], groups, *type.shape[axis + 1 :])
        properties: dict[str, Attribute] = {"function": Word(function), "axis": Number(axis)}
        if groups > 1:
            properties |= {"groups": Number(groups), "every": Number(every)}
        super().__init__(
            operands=[source], result_types=[RegType(shape, type.element)], properties=properties
        )

    def verify_(self) -> None:
        require(number_or(self.groups, 1) and number_or(self.every, 1), "needs positive `groups` and `every`")
        self.verify_fold(number_or(self.groups, 1))


@define
class ScanOp(FoldOp):
    """An inclusive prefix scan along one axis.

    %running = tile.scan add %shifted axis 1 : !tile.reg<64x64xf32>
    """

    name = "tile.scan"
    assembly_format = "$function $source `axis` $axis `:` type($result)"

    def __init__(self, function: str, source: SSAValue, axis: int) -> None:
        properties = {"function": Word(function), "axis": Number(axis)}
        super().__init__(operands=[source], result_types=[source.type], properties=properties)

    def verify_(self) -> None:
        self.verify_fold(None)


def is_arithmetic(op: Operation) -> bool:
    """Whether an op is a constant or an elementwise function, on scalars."""
    computes = isinstance(op, arith.ConstantOp) or function_of(op) is not None
    return computes and is_scalar(op.results[0].type)


def _isolated(block: Block) -> tuple[Block, list[SSAValue]]:
    """A copy of a block that uses nothing from outside, and the values to pass as its added arguments.

    Branches become selects. That is safe because no elementwise function can fail.
    """
    body, captured = Block(arg_types=block.arg_types), list[SSAValue]()
    values = dict[SSAValue, SSAValue](zip(block.args, body.args))

    def inside(value: SSAValue) -> SSAValue:
        if value in values:
            return values[value]
        if isinstance(value.owner, arith.ConstantOp):
            body.add_op(value.owner.clone(values))
        else:
            captured.append(value)
            values[value] = body.insert_arg(value.type, len(body.args))
        return values[value]

    def copy(source: Block) -> list[SSAValue]:
        *ops, terminator = source.ops
        for op in ops:
            operands = list(map(inside, op.operands))
            if not isinstance(op, scf.IfOp):
                body.add_op(op.clone(values))
                continue
            for result, *sides in zip(op.results, *(copy(x.block) for x in op.regions if x.blocks)):
                body.add_op(select := ElementwiseOp("select", *operands, *sides))
                select.location, values[result] = op.location, select.result
        return list(map(inside, terminator.operands))

    body.add_op(YieldOp(*copy(block)))
    return body, captured


class FoldWithOp(Op):
    """A reduction or a scan of several tiles together, with the function that its region computes.

    The block that is given to the constructor may have branches and use scalars from outside.
    """

    sources = var_operand_def(RegType)
    parameters = var_operand_def()
    axis = prop_def(Number)
    body = region_def("single_block")
    folded = var_result_def(RegType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure(), IsolatedFromAbove())

    def __init__(
        self, sources: Sequence[SSAValue], axis: int, block: Block, types: Sequence[Attribute], **flags: bool
    ) -> None:
        body, parameters = _isolated(block)
        super().__init__(
            operands=[sources, parameters],
            result_types=[types],
            regions=[Region(body)],
            properties={"axis": Number(axis)} | {name: flag(value) for name, value in flags.items()},
        )

    def verify_fold(self, extent: int | None) -> None:
        require(self.sources, "needs at least one tile")
        first, axis, block = RegType.of(self.sources[0]), self.axis.data, self.body.block
        elements = [element_of(x.type) for x in self.sources]
        alike = all(x.type == with_element(first, element) for x, element in zip(self.sources, elements))
        require(alike, "needs tiles of one shape and layout; broadcast them")
        require(axis < first.rank, f"needs an axis below {first.rank}")
        shape = (*first.shape[:axis], extent or first.shape[axis], *first.shape[axis + 1 :])
        results = [(shape_of(type), element_of(type)) for type in self.result_types]
        require(results == [(shape, x) for x in elements], f"gives a tile of shape {shape} for each source")
        require(all(is_scalar(x.type) for x in self.parameters), "takes only scalars after `using`")
        wanted = (*elements, *elements, *(x.type for x in self.parameters))
        require(block.arg_types == wanted, f"needs a body that takes ({', '.join(map(str, wanted))})")
        *ops, last = block.ops
        require(
            all(map(is_arithmetic, ops)), "needs a body of constants and elementwise functions on scalars"
        )
        yields = isinstance(last, YieldOp) and list(last.operand_types) == elements
        require(yields, f"needs a body that ends in a tile.yield of ({', '.join(map(str, elements))})")


_WITH = "(`using` $parameters^)? `:` type($folded) $body"


@define
class ReduceWithOp(FoldWithOp):
    """Reduce tiles of one shape together along one axis, which stays with extent 1.

    The body takes an element of each tile, then a later element of each, and then the scalars after `using`.
    It must be associative. Elements are combined in their order along the axis, unless the op is marked
    `commutative`. At the `async` level, the axis has no padding and does not cross warps.

        %products = tile.reduce_with %shifted axis 1 commutative : !tile.reg<64x1xf32> {
        ^bb0(%earlier: f32, %later: f32):
          %combined = tile.elementwise mul %earlier, %later : f32
          tile.yield %combined
        }
    """

    name = "tile.reduce_with"
    commutative = opt_prop_def(UnitAttr)
    assembly_format = f"$sources `axis` $axis (`commutative` $commutative^)? {_WITH}"

    def __init__(
        self, sources: Sequence[SSAValue], axis: int, block: Block, commutative: bool = False
    ) -> None:
        shape = [1 if number == axis else extent for number, extent in enumerate(shape_of(sources[0].type))]
        types = [RegType(shape, element_of(x.type)) for x in sources]
        super().__init__(sources, axis, block, types, commutative=commutative)

    def verify_(self) -> None:
        self.verify_fold(1)


@define
class ScanWithOp(FoldWithOp):
    """An inclusive prefix scan of tiles of one shape together, with a body like that of `tile.reduce_with`.

    With `reverse`, the scan starts at the end of the axis, so the body takes the later elements first.

        %decayed = tile.scan_with %shifted axis 1 reverse using %zero : !tile.reg<64x64xf32> {
        ^bb0(%prefix: f32, %own: f32, %floor: f32):
          %larger = tile.elementwise max %prefix, %own : f32
          %bounded = tile.elementwise max %larger, %floor : f32
          tile.yield %bounded
        }
    """

    name = "tile.scan_with"
    reverse = opt_prop_def(UnitAttr)
    assembly_format = f"$sources `axis` $axis (`reverse` $reverse^)? {_WITH}"

    def __init__(self, sources: Sequence[SSAValue], axis: int, block: Block, reverse: bool = False) -> None:
        super().__init__(sources, axis, block, [x.type for x in sources], reverse=reverse)

    def verify_(self) -> None:
        self.verify_fold(None)


@define
class YieldOp(Op):
    """The results of the body of `tile.reduce_with` or `tile.scan_with`.

    %latest = tile.scan_with %shifted axis 0 : !tile.reg<64x64xf32> {
    ^bb0(%first: f32, %second: f32):
      tile.yield %second
    }
    """

    name = "tile.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())
    assembly_format = "$values"

    def __init__(self, *values: SSAValue) -> None:
        super().__init__(operands=[values])


REDUCTIONS = (ReduceOp, ReduceWithOp)
SCANS = (ScanOp, ScanWithOp)
