"""Rules for views and for the ops that move elements between global memory and registers."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from ...dialects import async_copy, tile
from ...dialects.location import where
from ...errors import ArgumentError
from .. import elements, views
from ..checker import UPDATE, WRITE, Units, address_of
from ..elements import Values
from ..routine import Frame, Function, Rules, failure, site_of
from .block import BlockFrame

VIEWS = Rules()


@VIEWS.of(tile.DimOp)
def _dim(op: tile.DimOp) -> Function:
    return lambda _, view: np.int64(view.shape[op.axis.data])


@VIEWS.of(tile.StrideOp)
def _stride(op: tile.StrideOp) -> Function:
    return lambda _, view: np.int64(views.strides_of(view)[op.axis.data])


@VIEWS.of(tile.ViewOp)
def _view(op: tile.ViewOp) -> Function:
    declared, dtype = tile.ViewType.of(op.result).shape, elements.numpy_dtype_of(op.result.type)

    def view(_: Frame, base: np.ndarray, offset: int, sizes: list[int], strides: list[int]) -> np.ndarray:
        parts = int(offset), [int(x) for x in sizes], [int(x) for x in strides]
        if flaw := views.view_flaw(views.span(0, base.shape, views.strides_of(base)), *parts):
            raise failure(op, flaw)
        if any(extent not in (None, size) for extent, size in zip(declared, sizes)):
            raise failure(
                op, f"has the sizes {parts[1]}, which do not match its type {op.result.type}; use `?` there"
            )
        return views.strided(base, *parts).view(dtype)

    return view


@VIEWS.of(tile.AssumeOp)
def _assume(op: tile.AssumeOp) -> Function:
    unit, align = op.unit.data if op.unit else None, op.align.data

    def assume(frame: Frame, view: np.ndarray) -> np.ndarray:
        if op.likely or views.array_fits(view, unit, align):
            return view
        complaint = (
            f"needs stride 1 along axis {unit} and rows aligned to {align} bytes, but the array has shape "
            f"{list(view.shape)} and strides {views.strides_of(view)}; pass an aligned copy, or assume less"
        )
        if isinstance(frame, BlockFrame):
            raise failure(op, complaint)
        raise ArgumentError(f"{where(op)}: {op.name} {complaint}")

    return assume


ACCESSES = Rules(VIEWS)


@ACCESSES.of(tile.PickOp)
def _pick(op: tile.PickOp) -> Function:
    def pick(_: Frame, index: int, choices: list[object]) -> object:
        if not 0 <= index < len(choices):
            raise failure(op, f"has the index {index}, and only {len(choices)} choices")
        return choices[index]

    return pick


@ACCESSES.of(tile.AwaitPreviousOp, tile.LaunchNextOp, tile.PaceOp, tile.PrefetchOp)
def _hint(op: tile.AwaitPreviousOp | tile.LaunchNextOp | tile.PaceOp | tile.PrefetchOp) -> Function:
    return lambda *_: None


def require_writable(op: Operation, view: np.ndarray) -> None:
    if not view.flags.writeable:
        raise failure(op, "writes to a read-only array; pass a writable one, or write to a copy")


def units_of(view: np.ndarray, index: Sequence[np.ndarray] | None = None) -> Units:
    """The elements at `index`, or all of them."""
    return Units(address_of(view) + views.byte_offsets(view, index), view.itemsize)


def window_loader(op: tile.WindowOp) -> Function:
    site, axes, shape = site_of(op), op.axes.data, op.extents

    def load(
        block: BlockFrame, view: np.ndarray, at: Sequence[int], fill: Values | None = None
    ) -> np.ndarray:
        found = views.window(view, at, axes, shape)
        if found and block.memory.follows(view):
            if op in block.polls:
                block.poll(op, site, units_of(found[0]))
            else:
                block.read(op, site, found[0])
        if found and found[0].shape == shape:
            return found[0].copy(order="K")
        result = np.full(shape, 0 if fill is None else fill, view.dtype)
        if found:
            result[found[1]] = found[0]
        return result

    return load


def part_storer(op: tile.StoreOp | tile.CopyFromSharedOp | async_copy.StoreOp) -> Function:
    """A function that stores to all of a view, or combines with it."""
    site, name = site_of(op), op.combine.data if op.combine else ""

    def store(block: BlockFrame, part: np.ndarray, value: Values) -> None:
        require_writable(op, part)
        block.memory.note(block.actor(op), UPDATE if name else WRITE, site, part, (), name)
        if not name:
            part[...] = value
        elif views.is_nested(part.shape, part.strides):
            part[...] = combine(part, value)
        else:  # Several of its elements may have one address, as in the gradient of sliding windows.
            values = np.broadcast_to(value, part.shape).ravel()
            for chosen in elements.rounds_of(views.byte_offsets(part)):
                part.flat[chosen] = combine(part.flat[chosen], values[chosen])

    def combine(old: np.ndarray, new: Values) -> np.ndarray:
        return elements.function(name, old.dtype)(old, new)

    return store


def window_storer(op: tile.StoreOp | tile.CopyFromSharedOp) -> Function:
    store_part, axes, shape = part_storer(op), op.axes.data, op.extents

    def store(block: BlockFrame, view: np.ndarray, at: Sequence[int], value: Values) -> None:
        if found := views.window(view, at, axes, shape):
            store_part(block, found[0], value.reshape(shape)[found[1]])

    return store


@ACCESSES.of(tile.LoadOp)
def _load(op: tile.LoadOp) -> Function:
    load = window_loader(op)
    return lambda block, view, at, fill: load(block, view, at, fill)[()]


ACCESSES.of(tile.StoreOp)(window_storer)


def stretched(value: Values, shape: Sequence[int]) -> np.ndarray:
    """`np.broadcast_to`, which is slow even when it has nothing to do."""
    return np.asarray(value) if value.shape == tuple(shape) else np.broadcast_to(value, shape)


def named(
    op: Operation, shape: Sequence[int], view: np.ndarray, indices: list[Values], mask: Values
) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
    """The view with at least one axis, the coordinates of the elements that the mask keeps, and the mask."""
    mask = np.ones(shape, bool) if mask is None else stretched(mask, shape)
    for x, extent in zip(indices, view.shape) if isinstance(op, tile.GatherOp) and op.padded else ():
        mask = mask & (x >= 0) & (x < extent)
    if not indices:
        view, indices = view[None], [np.int64(0)]
    index = tuple(stretched(x, shape)[mask] for x in indices)
    for axis, (coordinates, extent) in enumerate(zip(index, view.shape)):
        if (outside := (coordinates < 0) | (coordinates >= extent)).any():
            raise failure(
                op,
                f"has the index {coordinates[outside][0]}, out of bounds for axis {axis} of extent {extent}; "
                "correct it, or mask it",
            )
    return view, tuple(x.astype(np.int64) for x in index), mask


@ACCESSES.of(tile.GatherOp, tile.AtomicLoadOp)
def _gather(op: tile.GatherOp | tile.AtomicLoadOp) -> Function:
    site, shape, atomic = site_of(op), tile.shape_of(op.result.type), isinstance(op, tile.AtomicLoadOp)

    def gather(
        block: BlockFrame,
        view: np.ndarray,
        indices: list[Values],
        mask: Values,
        fill: Values | None = None,
        *_: object,
    ) -> Values:
        view, index, mask = named(op, shape, view, indices, mask)
        if block.memory.follows(view):
            (block.poll if atomic or op in block.polls else block.read)(op, site, units_of(view, index))
        result = np.full(shape, 0 if fill is None else fill, view.dtype)
        result[mask] = view[index]
        return result[()]

    return gather


@ACCESSES.of(tile.ScatterOp)
def _scatter(op: tile.ScatterOp) -> Function:
    site = site_of(op)

    def scatter(
        block: BlockFrame, view: np.ndarray, indices: list[Values], mask: Values, value: Values
    ) -> None:
        view, index, mask = named(op, value.shape, view, indices, mask)
        require_writable(op, view)
        block.memory.note(block.actor(op), WRITE, site, units_of(view, index))
        view[index] = np.asarray(value)[mask]

    return scatter
