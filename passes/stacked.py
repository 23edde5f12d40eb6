"""Parts of windows, including those that are reshaped to or from a matrix whose rows stack several axes."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from ..dialects import tile
from ..dialects.builder import Builder, Operand
from ..hardware.stacking import box_of, can_stack, place_of
from .analysis.alignment import alignment_of
from .analysis.flow import result_of


def shifted(
    builder: Builder, op: tile.WindowOp, origin: Sequence[Operand], at: Sequence[SSAValue] = ()
) -> list[SSAValue]:
    """The coordinates in the view of element `origin` of a matrix, whose rows may stand for several axes.

    The matrix starts at `at` if that is given, and otherwise at the start of the window.
    """

    def divide(row: Operand, extent: int) -> tuple[Operand, Operand]:
        if isinstance(row, int):
            return divmod(row, extent)
        return builder.apply("div", row, extent), builder.apply("rem", row, extent)

    if len(origin) < len(op.extents):
        origin = [*place_of(origin[0], op.extents[:-1], divide), origin[1]]
    shifts = dict(zip(op.axes.data, origin))
    return [builder.add(x, shifts.get(axis, 0)) for axis, x in enumerate(at or op.at)]


def stored_tile(store: tile.StoreOp) -> SSAValue:
    """The tile that a store writes, or the matrix behind its reshape if that can be stored directly."""
    reshape = result_of(store.value, tile.ReshapeOp)
    is_stacked = reshape and _is_box_of(store, reshape.source)
    across = alignment_of(store.view, likely=True).unit in store.axes.data[:-2]
    return reshape.source if reshape and is_stacked and not across else store.value


def _is_box_of(op: tile.WindowOp, matrix: SSAValue) -> bool:
    *rows, columns = op.extents or (0,)
    return len(rows) > 1 and tile.shape_of(matrix.type)[1:] == (columns,) and can_stack(rows)


def stacked_load(op: Operation) -> tile.LoadOp | None:
    """The load of a box that this op reshapes to a matrix, of which any group of rows is a box too."""
    load = result_of(op.source, tile.LoadOp) if isinstance(op, tile.ReshapeOp) else None
    return load if load and _is_box_of(load, op.results[0]) else None


def load_part(
    builder: Builder, load: tile.LoadOp, origin: Sequence[Operand], shape: Sequence[int]
) -> tile.LoadOp:
    """Load a part of a window. Its `origin` and `shape` may be those of a part of a stacked matrix."""
    if len(shape) < len(load.extents):
        shape = (*(box_of(load.extents[:-1], shape[0]) or ()), shape[1])
    return tile.LoadOp(load.view, shifted(builder, load, origin), load.axes.data, shape, load.fill)
