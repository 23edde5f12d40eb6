"""`scf.parallel` and the control flow and accesses of `affine`, as `scf.for`, `scf.if` and `memref` ops."""

from abc import ABC
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import islice
from typing import Any, Self

from xdsl.dialects import affine, arith, memref, scf
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    AffineMapAttr,
    AffineSetAttr,
    ArrayAttr,
    DenseArrayBase,
    DenseIntElementsAttr,
    IndexType,
    IntegerAttr,
    StringAttr,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.utils import parse_dynamic_index_list_without_types
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from ..builder import INDEX
from ..tile import dtype_of
from ..tile.functions import identity
from .expansion import Expansion, Replacement, Sugar, Values
from .syntax import parse_result_types

_TESTS = {"==": "eq", ">=": "ge", "<=": "le"}


def _applied(builder: Expansion, map: AffineMap, operands: Values) -> list[SSAValue]:
    if len(operands) != (count := map.num_dims + map.num_symbols):
        raise VerifyException(f"has {len(operands)} operands for a map that takes {count}")

    def value(result: AffineExpr) -> SSAValue:
        for position, operand in enumerate(operands):
            symbol = position - map.num_dims
            if result == (AffineExpr.dimension(position) if symbol < 0 else AffineExpr.symbol(symbol)):
                return operand
        if (constant := getattr(result, "value", None)) is not None:
            return builder.constant(constant)
        return builder.value(
            affine.ApplyOp(operands, AffineMapAttr(AffineMap(map.num_dims, map.num_symbols, (result,))))
        )

    return [value(result) for result in map.results]


def _bound(builder: Expansion, combiner: str, values: Values) -> SSAValue:
    if not values:
        raise VerifyException("each of its bounds needs a value")
    return reduce(lambda a, b: builder.apply(combiner, a, b), values)


def _affine_for(op: affine.ForOp) -> Replacement:
    builder = Expansion.start()
    start = _bound(builder, "max", _applied(builder, op.lowerBoundMap.data, op.lowerBoundOperands))
    stop = _bound(builder, "min", _applied(builder, op.upperBoundMap.data, op.upperBoundOperands))

    def body(inner: Expansion, counter: SSAValue, carried: Values) -> Values:
        return inner.absorb(op.body.block, [counter, *carried]).operands

    return builder.replacement(op, builder.loop(start, stop, op.step.value.data, op.inits, body))


def _affine_if(op: affine.IfOp) -> Replacement:
    builder, condition = Expansion.start(), op.condition.data
    sides = AffineMap(condition.num_dims, condition.num_symbols, tuple(x.lhs for x in condition.constraints))
    tests = zip(condition.constraints, _applied(builder, sides, op.args))
    holds = builder.all_of([builder.apply(_TESTS[x.kind.value], value, 0) for x, value in tests])

    def side(region: Region) -> Callable[[Expansion], Values]:
        return lambda inner: inner.absorb(region.block, ()).operands if region.blocks else ()

    return builder.replacement(op, builder.branch(holds, *map(side, op.regions)))


def _affine_access(op: affine.LoadOp | affine.StoreOp) -> Replacement:
    builder = Expansion.start()
    at = _applied(builder, op.map.data, op.indices)
    new = (
        memref.StoreOp.get(op.value, op.memref, at)
        if isinstance(op, affine.StoreOp)
        else memref.LoadOp.get(op.memref, at)
    )
    return builder.replacement(op, builder.insert(new).results)


def _parallel(op: scf.ParallelOp) -> Replacement:
    def body(builder: Expansion, counters: Values, totals: Values) -> Values:
        end = builder.absorb(op.body.block, counters)
        terms = zip(end.regions, totals, end.operands)
        return [builder.absorb(region.block, [total, term]).operands[0] for region, total, term in terms]

    builder = Expansion.start()
    return builder.replacement(
        op, builder.nest([*zip(op.lowerBound, op.upperBound, op.step)], op.initVals, body)
    )


def parse_parallel(op: type[Operation], parser: Parser) -> Operation:
    """`(%i, %j) = (%a, %b) to (%c, %d) step (%e, %f) init (%zero) -> f32 { ... }`"""
    parens = parser.Delimiter.PAREN
    counters = parser.parse_comma_separated_list(
        parens, lambda: parser.parse_argument(expect_type=False).resolve(INDEX)
    )
    bounds: list[Values] = []
    for word in ("=", "to", "step"):
        parser.parse_characters(word)
        bounds.append(parser.parse_comma_separated_list(parens, lambda: parser.parse_operand(INDEX)))
    start, names = parser.pos, []
    if parser.parse_optional_keyword("init"):
        names = parser.parse_comma_separated_list(parens, parser.parse_unresolved_operand)
    firsts = parser.resolve_operands(names, parse_result_types(parser), start)
    body = parser.parse_region(counters)
    if not isinstance(body.block.last_op, scf.ReduceOp):
        body.block.add_op(scf.ReduceOp())
    parser.parse_optional_attr_dict()  # This holds a mapping to processors, but the compiler chooses its own.
    return scf.ParallelOp(bounds[0], bounds[1], bounds[2], body, firsts)


def parse_affine_if(op: type[Operation], parser: Parser) -> Operation:
    """`affine_set<(i)[n] : (n - i >= 0)>(%i)[%n] -> f32 { ... } else { ... }`"""
    if not isinstance(condition := parser.parse_attribute(), AffineSetAttr):
        parser.raise_error("expected an affine set")
    operands: list[SSAValue] = []
    for brackets in (parser.Delimiter.PAREN, parser.Delimiter.SQUARE):
        operands += (
            parser.parse_optional_comma_separated_list(brackets, lambda: parser.parse_operand(INDEX)) or ()
        )
    types = parse_result_types(parser)
    regions = [
        parser.parse_region(),
        parser.parse_region() if parser.parse_optional_keyword("else") else Region(),
    ]
    regions[0] = regions[0] if regions[0].blocks else Region(Block())
    for block in (block for region in regions for block in region.blocks):
        if not isinstance(block.last_op, affine.YieldOp):
            block.add_op(affine.YieldOp.get())
    parser.parse_optional_attr_dict()
    return op.create(
        operands=operands, result_types=types, properties={"condition": condition}, regions=regions
    )


# Each reduction of `affine.parallel`: its op, and the function whose identity it starts from.
_REDUCTIONS: dict[str, tuple[Any, str]] = {
    "addf": (arith.AddfOp, "add"),
    "addi": (arith.AddiOp, "add"),
    "mulf": (arith.MulfOp, "mul"),
    "muli": (arith.MuliOp, "mul"),
    "maximumf": (arith.MaximumfOp, "max"),
    "minimumf": (arith.MinimumfOp, "min"),
    "maxnumf": (arith.MaxnumfOp, "maxnum"),
    "minnumf": (arith.MinnumfOp, "minnum"),
    "maxs": (arith.MaxSIOp, "max"),
    "mins": (arith.MinSIOp, "min"),
    "andi": (arith.AndIOp, "and"),
    "ori": (arith.OrIOp, "or"),
    "xori": (arith.XOrIOp, "xor"),
}


@irdl_op_definition
class AffineParallelOp(Sugar):
    """`(%i, %j) = (0, max(1, %m)) to (8, %n) step (1, 2) reduce ("addf") -> f32 { ... }`"""

    name = "affine.parallel"

    bounds = var_operand_def(IndexType)
    lowerBoundsMap = prop_def(AffineMapAttr)
    lowerBoundsGroups = prop_def(DenseIntElementsAttr)
    upperBoundsMap = prop_def(AffineMapAttr)
    upperBoundsGroups = prop_def(DenseIntElementsAttr)
    steps = prop_def(ArrayAttr[IntegerAttr[I64]])
    reductions = prop_def(ArrayAttr)
    body = region_def("single_block")
    res = var_result_def()

    @classmethod
    def parse(cls, parser: Any) -> Self:
        parens, operands, properties = parser.Delimiter.PAREN, list[SSAValue](), dict[str, Any]()
        counters = parser.parse_comma_separated_list(
            parens, lambda: parser.parse_argument(expect_type=False).resolve(INDEX)
        )
        for word, side, combiner in (("=", "lower", "max"), ("to", "upper", "min")):
            parser.parse_characters(word)
            map, groups, values = parser.parse_affine_bounds(combiner)
            properties[f"{side}BoundsMap"], operands = AffineMapAttr(map), operands + values
            properties[f"{side}BoundsGroups"] = DenseIntElementsAttr.from_list(
                TensorType(i32, [len(groups)]), groups
            )

        def listed(keyword: str, item: Callable[[], Any]) -> list[Any]:
            return (
                parser.parse_comma_separated_list(parens, item)
                if parser.parse_optional_keyword(keyword)
                else []
            )

        steps = listed("step", parser.parse_integer) or [1] * len(counters)
        properties["steps"] = ArrayAttr([IntegerAttr(step, i64) for step in steps])
        properties["reductions"] = ArrayAttr(listed("reduce", parser.parse_attribute))
        types, body = parse_result_types(parser), parser.parse_region(counters)
        if not isinstance(body.block.last_op, affine.YieldOp):
            body.block.add_op(affine.YieldOp.get())
        parser.parse_optional_attr_dict()
        return cls.create(operands=operands, result_types=types, properties=properties, regions=[body])

    def expand(self) -> Replacement:
        builder, cut = (
            Expansion.start(),
            self.lowerBoundsMap.data.num_dims + self.lowerBoundsMap.data.num_symbols,
        )

        def bounds(combiner: str, map: AffineMapAttr, groups: Any, operands: Values) -> Values:
            values = iter(_applied(builder, map.data, operands))
            return [_bound(builder, combiner, list(islice(values, count))) for count in groups.get_values()]

        starts = bounds("max", self.lowerBoundsMap, self.lowerBoundsGroups, self.bounds[:cut])
        stops = bounds("min", self.upperBoundsMap, self.upperBoundsGroups, self.bounds[cut:])
        steps = [step.value.data for step in self.steps]
        if not len(starts) == len(stops) == len(steps) == len(self.body.block.args):
            raise VerifyException("needs two bounds and a step for each of its counters")
        # The generic form gives each reduction a number, which differs between releases of MLIR.
        kinds = [
            _REDUCTIONS[x.data]
            for x in self.reductions
            if isinstance(x, StringAttr) and x.data in _REDUCTIONS
        ]
        if len(kinds) != len(self.res):
            raise VerifyException(
                f"each result needs a reduction, in the custom form; choose from {', '.join(_REDUCTIONS)}"
            )

        def body(inner: Expansion, counters: Values, totals: Values) -> Values:
            terms = zip(kinds, totals, inner.absorb(self.body.block, counters).operands)
            return [inner.value(op(total, term)) for (op, _), total, term in terms]

        dtypes = zip(kinds, self.result_types, map(dtype_of, self.result_types))
        firsts = [builder.constant(identity(kind[1], x), type) for kind, type, x in dtypes]
        return builder.replacement(self, builder.nest([*zip(starts, stops, steps)], firsts, body))


class _MixedRadix(Sugar, ABC):
    """Converts between a row-major position and indices. The outermost extent is optional, and unused."""

    values = var_operand_def(IndexType)
    """The position or the indices, and then the extents that are not numbers."""
    static_basis = prop_def(DenseArrayBase[I64])
    disjoint = opt_prop_def()
    segments = opt_prop_def(prop_name=AttrSizedOperandSegments.attribute_name)
    res = var_result_def(IndexType)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parser.parse_optional_keyword("disjoint")
        given = parser.parse_optional_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: parser.parse_operand(INDEX)
        )
        values = given or [parser.parse_operand(INDEX)]
        parser.parse_keyword("by" if given else "into")
        names, numbers = parse_dynamic_index_list_without_types(
            parser, DYNAMIC_INDEX, delimiter=parser.Delimiter.PAREN
        )
        parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.create(
            operands=[*values, *(parser.resolve_operand(name, INDEX) for name in names)],
            result_types=parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type),
            properties={"static_basis": DenseArrayBase.from_list(i64, numbers)},
        )

    def split(self, builder: Expansion) -> tuple[Values, Values]:
        """The position or the indices, and all the extents but the outermost."""
        numbers = self.static_basis.get_values()
        count = len(self.values) - numbers.count(DYNAMIC_INDEX)
        if (rank := max(count, len(self.res))) - len(numbers) not in (0, 1) or min(count, len(self.res)) != 1:
            raise VerifyException("needs an extent for each index, or for each but the first")
        extents = builder.mixed(numbers, self.values[count:])
        return self.values[:count], extents[len(extents) + 1 - rank :]


@irdl_op_definition
class LinearizeIndexOp(_MixedRadix):
    name = "affine.linearize_index"

    def expand(self) -> Replacement:
        (position, *indices), extents = self.split(builder := Expansion.start())
        for index, extent in zip(indices, extents):
            position = builder.add(builder.mul(position, extent), index)
        return builder.replacement(self, [position])


@irdl_op_definition
class DelinearizeIndexOp(_MixedRadix):
    name = "affine.delinearize_index"

    def expand(self) -> Replacement:
        (position,), extents = self.split(builder := Expansion.start())
        indices: list[SSAValue] = []
        for extent in reversed(extents):
            quotient = builder.value(arith.FloorDivSIOp(position, extent))
            indices.append(builder.sub(position, builder.mul(quotient, extent)))
            position = quotient
        return builder.replacement(self, [position, *reversed(indices)])


OPS: Sequence[type[Operation]] = [AffineParallelOp, LinearizeIndexOp, DelinearizeIndexOp]
EXPANSIONS: dict[str, Callable[[Any], Replacement]] = {
    "affine.for": _affine_for,
    "affine.if": _affine_if,
    "affine.load": _affine_access,
    "affine.store": _affine_access,
    "scf.parallel": _parallel,
}
"""For xDSL's own classes, what `Sugar.expand` is for ours."""
