"""The function of a reduction or a scan, as something that a pass can apply to tiles that have layouts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import i1
from xdsl.ir import Attribute, Block, SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.tile.functions import identity
from ...hardware.layout import Digit
from ..analysis.flow import terminator
from ..rewriting import body_of, retype
from .assign_layouts import with_layout

Tiles: TypeAlias = Sequence[SSAValue]


def fold(builder: Builder, function: str, source: SSAValue, axis: int, keep: Digit | None = None) -> SSAValue:
    """Reduce along an axis, except for the layout digit `keep` if given, and set the result's layout."""
    op = builder.insert(tile.ReduceOp(function, source, axis, *((keep.extent, keep.stride) if keep else ())))
    return retype(op.result, with_layout(op.result, tile.layout_of(source).reduced(axis, keep)))


class Named(NamedTuple):
    """One of COMBINERS. It takes one tile, commutes, and has an identity."""

    function: str

    def apply(self, builder: Builder, first: Tiles, second: Tiles) -> Tiles:
        return [builder.apply(self.function, *first, *second)]

    def reduce(self, builder: Builder, tiles: Tiles, axis: int, reverse: bool = False) -> Tiles:
        return [fold(builder, self.function, tiles[0], axis)]

    def scan(self, builder: Builder, tiles: Tiles, axis: int, reverse: bool) -> Tiles:
        return builder.insert(tile.ScanOp(self.function, tiles[0], axis)).results

    def masked(self, builder: Builder, tiles: Tiles, mask: SSAValue) -> tuple["Combiner", Tiles]:
        dtype, element = tile.dtype_of(tiles[0].type), tile.element_of(tiles[0].type)
        neutral = builder.constant(identity(self.function, dtype), element)
        return self, [builder.apply("select", mask, tiles[0], neutral)]


class Associative(NamedTuple):
    """Any associative function. `apply` builds it, on scalars or on tiles."""

    apply: Callable[[Builder, Tiles, Tiles], Tiles]

    def _body(self, builder: Builder, tiles: Tiles, swapped: bool = False) -> Block:
        block = Block(arg_types=[tile.element_of(x.type) for x in tiles] * 2)
        inner, sides = builder.at_end(block), [block.args[: len(tiles)], block.args[len(tiles) :]]
        inner.insert(tile.YieldOp(*self.apply(inner, sides[swapped], sides[not swapped])))
        return block

    def reduce(self, builder: Builder, tiles: Tiles, axis: int, reverse: bool = False) -> Tiles:
        op = builder.insert(tile.ReduceWithOp(tiles, axis, self._body(builder, tiles, reverse)))
        return [retype(x, with_layout(x, tile.layout_of(tiles[0]).reduced(axis))) for x in op.results]

    def scan(self, builder: Builder, tiles: Tiles, axis: int, reverse: bool) -> Tiles:
        return builder.insert(tile.ScanWithOp(tiles, axis, self._body(builder, tiles), reverse)).results

    def masked(self, builder: Builder, tiles: Tiles, mask: SSAValue) -> tuple["Combiner", Tiles]:
        """A function and its operands in which the elements outside `mask` count for nothing.

        There is no identity to put in their place, so the mask becomes one more tile. A second operand that
        lacks this tile counts in full.
        """
        count = len(tiles)

        def apply(builder: Builder, first: Tiles, second: Tiles) -> Tiles:
            has_first, has_second = first[count], (*second, builder.constant(1, i1))[count]
            both = self.apply(builder, first[:count], second[:count])
            values = [
                builder.apply("select", has_first, builder.apply("select", has_second, ab, a), b)
                for a, b, ab in zip(first, second, both)
            ]
            return [*values, builder.apply("or", has_first, has_second)]

        return Associative(apply), [*tiles, mask]


Combiner: TypeAlias = Named | Associative


def _inline(builder: Builder, body: Block, arguments: Tiles) -> list[SSAValue]:
    """Build a body's arithmetic on arguments that may be tiles."""
    values = dict[SSAValue, SSAValue](zip(body.args, arguments))
    for op in body_of(body):
        function, operands = tile.function_of(op), [values[x] for x in op.operands]
        if function is None:
            copy = op.clone()
        elif function in ("convert", "bitcast"):
            kind = tile.ConvertOp if function == "convert" else tile.BitcastOp
            copy = kind(operands[0], tile.with_element(operands[0].type, op.results[0].type))
        else:
            copy = tile.ElementwiseOp(function, *operands)
        copy.location = op.location
        values[op.results[0]] = builder.value(copy)
    return [values[x] for x in terminator(body).operands]


def combiner_of(op: tile.ScanOp | tile.FoldWithOp) -> Combiner:
    if isinstance(op, tile.ScanOp):
        return Named(op.function.data)

    def like(builder: Builder, value: SSAValue, type: Attribute) -> SSAValue:
        return value if value.type == type else builder.value(tile.SplatOp(value, type))

    def apply(builder: Builder, first: Tiles, second: Tiles) -> Tiles:
        results = _inline(builder, op.body.block, [*first, *second, *op.parameters])
        return [like(builder, result, x.type) for result, x in zip(results, first)]

    return Associative(apply)
