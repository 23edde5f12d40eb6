"""Reductions and scans with the user's own function."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Block

from ...dialects import tile
from . import shapes
from .control import enclosed
from .dtypes import ValueKind, promote
from .tiles import Tile, convert, is_number, kind_of, stretch
from .trace import UnlocatedError, builder, current

Combine = Callable[[Any, Any], Any]


def _operands(name: str, combine: Combine, tiles: Any) -> list[Tile]:
    """The tiles, broadcast to one shape."""
    kinds = [kind_of(x) for x in shapes.as_tuple(tiles)] if callable(combine) else []
    if not (shape := shapes.broadcast_shape([kind.shape for kind in kinds])):
        raise UnlocatedError(
            f"wl.{name} takes a function and then a tile or a tuple of tiles, "
            f"as in wl.{name}(lambda a, b: a + b, x, axis=0)"
        )
    return [Tile(stretch(x, promote([kind], shape))) for x, kind in zip(shapes.as_tuple(tiles), kinds)]


def _like(tiles: Any, items: Sequence[Tile]) -> Any:
    """The items, grouped as the user grouped `tiles`."""
    if not isinstance(tiles, tuple | list):
        return items[0]
    return getattr(type(tiles), "_make", tuple)(items)


def _require_same(tiles: Any, result: Any, operands: Sequence[Tile]) -> None:
    items = shapes.as_tuple(result)
    grouped = isinstance(tiles, tuple | list)
    if (
        grouped != isinstance(result, tuple | list)
        or len(items) != len(operands)
        or not all(map(is_number, items))
    ):
        wanted = f"a tuple of {len(operands)} values" if grouped else "one value"
        raise UnlocatedError(f"`combine` must return {wanted}, as each of its arguments is, not {result!r}")
    for position, (item, operand) in enumerate(zip(items, operands)):
        kind, wanted = kind_of(item), ValueKind(operand.dtype)
        if kind.shape or (promote([kind, wanted], ()) if kind.weak else kind).dtype is not operand.dtype:
            which = f" as item {position}" if grouped else ""
            remedy = (
                "it combines single elements"
                if kind.shape
                else "convert the result, or the tile, with astype"
            )
            raise UnlocatedError(f"`combine` must return {wanted}{which}, but it returns {kind}; {remedy}")


def _body(combine: Combine, tiles: Any, operands: Sequence[Tile]) -> Block:
    """Translate `combine`, on one element of each tile from each side."""
    block, count = Block(arg_types=[x.dtype.element for x in operands] * 2), len(operands)
    with enclosed(block, "function `combine`", conditional=True):
        scalars = list(map(Tile, block.args))
        result = current().call(combine, [_like(tiles, scalars[:count]), _like(tiles, scalars[count:])], {})
        _require_same(tiles, result, operands)
        values = [convert(x, ValueKind(like.dtype)) for x, like in zip(shapes.as_tuple(result), operands)]
        builder().insert(tile.YieldOp(*values))
    for op in block.walk():
        if not (tile.is_arithmetic(op) or isinstance(op, scf.IfOp | scf.YieldOp | tile.YieldOp)):
            raise UnlocatedError(
                f"`combine` may only compute with scalars and branch on them, but it needs {op.name}; "
                "load, check and make tiles outside it, and unroll its loops with wl.static_range"
            )
    return block


def reduce(
    combine: Combine, tiles: Any, axis: int | None = None, keepdims: bool = False, commutative: bool = False
) -> Any:
    """Reduce a tile, or a tuple of tiles, with an associative function of two elements or two tuples.

    Elements are combined in their order along the axis, or in row-major order if it is None. If the order
    does not matter, `commutative=True` is quicker.
    """
    operands = _operands("reduce", combine, tiles)
    shape = operands[0].shape
    axes = shapes.axis_numbers(axis if axis is None else [axis], len(shape))
    for number in reversed(axes):
        block = _body(combine, tiles, operands)
        op = tile.ReduceWithOp([x.value for x in operands], number, block, bool(commutative))
        operands = list(map(Tile, builder().insert(op).results))
    return _like(tiles, operands if keepdims else [x.squeeze(axes) for x in operands])


def scan(combine: Combine, tiles: Any, axis: int = -1, reverse: bool = False) -> Any:
    """Return the running reductions along an axis. Each includes its own element.

    With `reverse=True` they run from the end of the axis, as if it were flipped before and after.
    """
    operands = _operands("scan", combine, tiles)
    number, block = shapes.axis_number(axis, operands[0].ndim), _body(combine, tiles, operands)
    op = builder().insert(tile.ScanWithOp([x.value for x in operands], number, block, bool(reverse)))
    return _like(tiles, list(map(Tile, op.results)))
