"""Rules for views and for the ops that move elements between global memory and registers."""

from collections.abc import Sequence

import numpy as np

from ...dialects import tile
from ...dialects.location import where
from ...errors import ArgumentError
from .. import elements, views
from ..elements import Values
from ..routine import Frame, Function, Rules, failure
from .block import Block

VIEWS = Rules()


@VIEWS.of(tile.DimOp)
def _dim(op: tile.DimOp) -> Function:
    return lambda _, view: np.int64(view.shape[op.axis.data])


@VIEWS.of(tile.StrideOp)
def _stride(op: tile.StrideOp) -> Function:
    return lambda _, view: np.int64(views.strides_of(view)[op.axis.data])


@VIEWS.of(tile.ViewOp)
def _view(op: tile.ViewOp) -> Function:
    declared = tile.ViewType.of(op.result).shape

    def view(_: Frame, base: np.ndarray, offset: int, sizes: list[int], strides: list[int]) -> np.ndarray:
        parts = int(offset), [int(x) for x in sizes], [int(x) for x in strides]
        if flaw := views.view_flaw(views.span(0, base.shape, views.strides_of(base)), *parts):
            raise failure(op, flaw)
        if any(extent not in (None, size) for extent, size in zip(declared, sizes)):
            raise failure(op, f"has the sizes {parts[1]}, against its type {op.result.type}; use `?` there")
        return views.strided(base, *parts)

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
        if isinstance(frame, Block):
            raise failure(op, complaint)
        raise ArgumentError(f"{where(op)}: {op.name} {complaint}")

    return assume


GLOBAL = Rules(VIEWS)


def load_window(op: tile.WindowOp, view: np.ndarray, at: Sequence[int], fill: Values = None) -> np.ndarray:
    shape = op.extents
    found = views.window(view, at, op.axes.data, shape)
    if found and found[0].shape == shape:
        return found[0].copy(order="K")
    result = np.full(shape, 0 if fill is None else fill, view.dtype)
    if found:
        result[found[1]] = found[0]
    return result


def store_window(op: tile.WindowOp, block: Block, view: np.ndarray, at: Sequence[int], value: Values) -> None:
    if found := views.window(view, at, op.axes.data, op.extents):
        part, inside = found
        block.storing(op, part)
        part[...] = value.reshape(op.extents)[inside]


@GLOBAL.of(tile.LoadOp)
def _load(op: tile.LoadOp) -> Function:
    return lambda _, view, at, fill: load_window(op, view, at, fill)[()]


@GLOBAL.of(tile.StoreOp)
def _store(op: tile.StoreOp) -> Function:
    return lambda block, view, at, value: store_window(op, block, view, at, value)


def _named(
    op: tile.IndexedOp, shape: Sequence[int], view: np.ndarray, indices: list[Values], mask: Values
) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
    """The view with at least one axis, the coordinates of the elements that the mask keeps, and the mask."""
    mask = np.broadcast_to(True if mask is None else mask, shape)
    if not indices:
        view, indices = view[None], [np.int64(0)]
    index = tuple(np.broadcast_to(x, shape)[mask] for x in indices)
    for axis, (coordinates, extent) in enumerate(zip(index, view.shape)):
        if (outside := (coordinates < 0) | (coordinates >= extent)).any():
            raise failure(
                op,
                f"has the index {coordinates[outside][0]}, out of bounds for axis {axis} of extent {extent}; "
                "correct it, or mask it",
            )
    return view, tuple(x.astype(np.int64) for x in index), mask


@GLOBAL.of(tile.GatherOp)
def _gather(op: tile.GatherOp) -> Function:
    shape = tile.shape_of(op.result.type)

    def gather(_: Block, view: np.ndarray, indices: list[Values], mask: Values, fill: Values) -> Values:
        view, index, mask = _named(op, shape, view, indices, mask)
        result = np.full(shape, 0 if fill is None else fill, view.dtype)
        result[mask] = view[index]
        return result[()]

    return gather


@GLOBAL.of(tile.ScatterOp)
def _scatter(op: tile.ScatterOp) -> Function:
    def scatter(block: Block, view: np.ndarray, indices: list[Values], mask: Values, value: Values) -> None:
        view, index, mask = _named(op, value.shape, view, indices, mask)
        block.storing(op, view, index)
        view[index] = np.asarray(value)[mask]

    return scatter


@GLOBAL.of(tile.AtomicOp)
def _atomic(op: tile.AtomicOp) -> Function:
    name, dtype = op.function.data, elements.dtype_of(op.value.type)
    combine = (lambda _, new: new) if name == "exchange" else elements.function(name, dtype)

    def atomic(block: Block, view: np.ndarray, indices: list[Values], mask: Values, value: Values) -> Values:
        view, index, mask = _named(op, value.shape, view, indices, mask)
        block.storing(op, view, index)
        operands = np.asarray(value)[mask]
        before, result = np.empty_like(operands), np.zeros(value.shape, dtype)
        for chosen in _rounds(views.byte_offsets(view, index)):
            where = tuple(x[chosen] for x in index)
            before[chosen] = view[where]
            view[where] = combine(before[chosen], operands[chosen])
        result[mask] = before
        return result[()]

    return atomic


def _rounds(addresses: np.ndarray) -> list[np.ndarray]:
    """Split positions into rounds in which no address repeats: first every first use, then every second."""
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    repeats = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(repeats, kind="stable")], np.cumsum(np.bincount(repeats))[:-1])
