"""Arrays in global memory, as a kernel sees them.

The Tensor Memory Accelerator (TMA) can copy only from views that the host plan defines, and the host does not
know a block's coordinates. So integer subscripts and transposes emit no op. `q[b, h].T` records `b`, `h` and
the order of the remaining axes, and passes them to the final load or store. Slices, reshapes and broadcasts
do emit a `tile.view`. It keeps the subscripted axes, so it depends on the block only if its own bounds do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder, constant_of
from ...dialects.tile.memory import COMBINERS
from ...hardware.architectures import VECTOR_BYTES
from ...passes.analysis.alignment import alignment_of, divisor
from . import shapes
from .checks import require
from .dtypes import KernelDType, ValueKind, as_dtype, boolean, f32, i64, kernel_dtype_of
from .shapes import PerAxis, Shape
from .strides import broadcast, index, is_same, require_extent, reshaped, sliced
from .subscripts import from_start
from .tiles import Number, Tile, as_index, as_tile, cast, convert, iota, kind_of, operand, stretch, wrap
from .trace import RankError, UnlocatedError, builder, current


def _query(base: SSAValue, kind: type[tile.DimOp | tile.StrideOp], axis: int) -> Any:
    """Return an extent or a stride. Its op is emitted once, right after the view's definition."""
    op = base.owner
    if isinstance(op, tile.AssumeOp) and isinstance(op.view.owner, tile.ViewOp):
        op = op.view.owner
    if isinstance(op, tile.ViewOp):
        return wrap((op.sizes if kind is tile.DimOp else op.strides)[axis])
    shape = tile.ViewType.of(base).shape
    if kind is tile.DimOp and shape[axis] is not None:
        return shape[axis]
    if kind is tile.DimOp and isinstance(op, host.AllocOp):
        return wrap(op.size_along(axis))
    for use in base.uses:
        if isinstance(use.operation, kind) and use.operation.axis.data == axis:
            return Tile(use.operation.result)
    place = builder().at_start(op) if isinstance(op, Block) else Builder.after(op)
    return Tile(place.value(kind(base, axis)))


@dataclass(frozen=True, eq=False)
class View:
    """An array in global memory, or a part of one. Use `load` to read elements into a tile."""

    base: SSAValue
    fixed: tuple[Any, ...]
    """For each axis of the base, the coordinate that a subscript has chosen, or None."""
    axes: tuple[int, ...]
    """For each of this view's axes, the corresponding axis of the base."""

    __array_ufunc__ = None

    @classmethod
    def of(cls, base: SSAValue) -> "View":
        rank = tile.ViewType.of(base).rank
        return cls(base, (None,) * rank, tuple(range(rank)))

    def __repr__(self) -> str:
        return f"<an array of {self.dtype} with {self.ndim} axes>"

    @property
    def dtype(self) -> KernelDType:
        return kernel_dtype_of(tile.element_of(self.base.type))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[Any, ...]:
        return PerAxis(_query(self.base, tile.DimOp, axis) for axis in self.axes)

    @property
    def strides(self) -> tuple[Any, ...]:
        """The strides, counted in elements."""
        return PerAxis(_query(self.base, tile.StrideOp, axis) for axis in self.axes)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def refuse_arithmetic(self, *_: object) -> NoReturn:
        raise UnlocatedError(
            "an array is memory, not a value or a pointer; compute with x.load(at, shape), "
            "or with x.gather(indices, mask=...) for single elements"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = refuse_arithmetic
    __rtruediv__ = __matmul__ = __neg__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = refuse_arithmetic
    __bool__ = __iter__ = refuse_arithmetic

    def __eq__(self, other: object) -> bool:
        return False if other is None else self.refuse_arithmetic()

    # Other views of the same memory.

    def transpose(self, *axes: Any) -> "View":
        """Axis i of the result is axis `axes[i]`. With no axes given, they are reversed."""
        order = shapes.permutation(shapes.spread(axes), self.ndim)
        return View(self.base, self.fixed, tuple(self.axes[axis] for axis in order))

    permute = transpose

    def swapaxes(self, first: int, second: int) -> "View":
        return self.transpose(shapes.swapped(first, second, self.ndim))

    @property
    def T(self) -> "View":
        return self.transpose()

    def _restrided(self, offset: Any, sizes: Sequence[Any], strides: Sequence[Any]) -> "View":
        """Make a view with these sizes and strides, after the axes that subscripts have fixed."""
        kept = [axis for axis, coordinate in enumerate(self.fixed) if coordinate is not None]
        sizes = [*(_query(self.base, tile.DimOp, axis) for axis in kept), *sizes]
        strides = [*(_query(self.base, tile.StrideOp, axis) for axis in kept), *strides]
        operands = ([as_index(x, "an extent") for x in part] for part in (sizes, strides))
        base = builder().view(self.base, as_index(offset, "an offset"), *operands)
        free = range(len(kept), len(sizes))
        return View(base, (*(self.fixed[axis] for axis in kept), *(None for _ in free)), tuple(free))

    def as_value(self) -> SSAValue:
        """Materialise this view as one SSA value, with its subscripts and transposes applied."""
        if self.axes == tuple(range(len(self.fixed))):
            return self.base
        offset: Any = 0
        for axis, coordinate in enumerate(self.fixed):
            if coordinate is not None:
                require(
                    (coordinate >= 0) & (coordinate < _query(self.base, tile.DimOp, axis)), "no such index"
                )
                offset += coordinate * _query(self.base, tile.StrideOp, axis)
        return View.of(self.base)._restrided(offset, self.shape, self.strides).base

    def broadcast_to(self, *shape: Any) -> "View":
        """Repeat axes of extent 1 and add leading ones, with a stride of 0."""
        sizes = [index(extent, "an extent") for extent in shapes.spread(shape)]
        if len(sizes) == self.ndim and all(map(is_same, sizes, self.shape)):
            return self
        return self._restrided(0, *broadcast(self.shape, self.strides, sizes))._likely_dense()

    def reshape(self, *shape: Any) -> "View":
        """Return a view of the same elements in a new shape. Axes that are merged must be evenly spaced."""
        is_contiguous = self.axes[-1:] == (alignment_of(self.base).unit,)
        dense = is_contiguous and divisor(as_index(self.shape[-1], "an extent")) > 1
        sizes, strides = reshaped(self.shape, self.strides, shapes.spread(shape), dense)
        return self._restrided(0, sizes, strides)._likely_dense()

    def _likely_dense(self) -> "View":
        """Hint that run-time strides are probably dense, so that the compiler specialises for that case."""
        if not self.axes or alignment_of(self.base, likely=True).unit not in (None, self.axes[-1]):
            return self
        dense = tile.AssumeOp(self.base, self.axes[-1], VECTOR_BYTES, likely=True)
        return View(builder().value(dense), self.fixed, self.axes)

    def flatten(self) -> "View":
        return self.reshape(-1)

    def _select(self, items: Sequence[Any]) -> "View":
        view = self
        if any(item is None or (isinstance(item, slice) and not _is_whole(item)) for item in items):
            offset, sizes, strides, old = 0, [], [], zip(self.shape, self.strides)
            for item in items:
                extent, stride = (1, 0) if item is None else next(old)
                if isinstance(item, slice) and not _is_whole(item):
                    start, extent, step = sliced(item, extent)
                    offset, stride = offset + start * stride, stride * step
                sizes.append(extent)
                strides.append(stride)
            view = self._restrided(offset, sizes, strides)
        fixed, axes = list(view.fixed), []
        keeps_axes = any(item is None or isinstance(item, slice) for item in items)
        for item, axis in zip(items, view.axes):
            if item is None or isinstance(item, slice):
                axes.append(axis)
                continue
            fixed[axis] = from_start(item, _query(view.base, tile.DimOp, axis), checked=keeps_axes)
        return View(view.base, tuple(fixed), tuple(axes))

    def _from_start(self, items: Sequence[Any]) -> Sequence[Any]:
        """Wrap the negative integers of a subscript. A negative index in a tile stays out of bounds."""
        if any(item is None or isinstance(item, slice) for item in items):
            return items
        return [x if kind_of(x).shape else from_start(x, extent) for x, extent in zip(items, self.shape)]

    def __getitem__(self, key: Any) -> Any:
        """Return a smaller view, or read elements if every axis is given an integer or a tile of integers."""
        items = shapes.subscripts(key, self.ndim)
        if _has_tile(items):
            return self.gather(self._from_start(items))
        view = self._select(items)
        return view if view.ndim else view.gather(())

    def __setitem__(self, key: Any, value: Number) -> None:
        items = shapes.subscripts(key, self.ndim)
        if _has_tile(items):
            return self.scatter(self._from_start(items), value)
        view = self._select(items)
        if not view.ndim:
            return view.scatter((), as_tile(value).item())
        shape = kind_of(value).shape
        if len(shape) < view.ndim:
            raise UnlocatedError(
                f"a slice with {view.ndim} axes takes a tile with as many; make one with wl.full"
            )
        for extent, held in zip(view.shape, shape[-view.ndim :]):
            require(
                extent <= held, "the tile is smaller than the slice; use x.store(at, tile) to write a part"
            )
        view.store((0,) * view.ndim, value)

    # Windows.

    def _coordinates(self, given: Any) -> list[Any]:
        """Map coordinates along this view's axes to coordinates along the base's axes."""
        given = shapes.as_tuple(given)
        if len(given) != self.ndim:
            raise RankError(
                f"this array has {self.ndim} axes and needs as many coordinates, not {len(given)}"
            )
        own = dict(zip(self.axes, given))
        return [own.get(axis, coordinate) for axis, coordinate in enumerate(self.fixed)]

    def window(self, at: Any, rank: int) -> tuple[list[SSAValue], tuple[int, ...]]:
        """The `at` and `axes` of an op on the base, for a tile that lies along this view's last axes."""
        if _has_tile(shapes.as_tuple(at)):
            raise UnlocatedError(
                "a window starts at integers; for a tile of indices use x.gather or x.scatter"
            )
        if rank > self.ndim:
            raise RankError(
                f"a tile of {rank} axes does not fit an array of {self.ndim}; reshape one of them"
            )
        return [as_index(x, "a coordinate") for x in self._coordinates(at)], self.axes[self.ndim - rank :]

    def load(self, at: Any = (), shape: Any = (), fill: Number = 0) -> Tile:
        """Load the tile of this shape that starts at the coordinates `at`. Without a shape, load one element.

        Elements that are out of bounds are read as `fill`.
        """
        shape = shapes.tile_shape(shape)
        if self.ndim and not shapes.as_tuple(at):
            raise UnlocatedError("a load needs coordinates and a shape, as in x.load((i, j), (64, 64))")
        coordinates, axes = self.window(at, len(shape))
        padding = convert(fill.item() if isinstance(fill, Tile) else fill, ValueKind(self.dtype))
        is_zero = repr(constant_of(padding)) in ("0", "0.0")
        op = tile.LoadOp(self.base, coordinates, axes, shape, None if is_zero else padding)
        return Tile(builder().value(op))

    def _fitted(self, value: Number) -> Tile:
        """Convert a value to this view's dtype, and drop axes of extent 1 until its rank fits."""
        converted = Tile(convert(value, ValueKind(self.dtype)))
        ones = [axis for axis, extent in enumerate(converted.shape) if extent == 1]
        return converted.squeeze(ones[: max(converted.ndim - self.ndim, 0)])

    def store(self, at: Any, value: Number, combine: str | None = None) -> None:
        """Write a tile or a scalar at `at`, converted to this array's dtype.

        Out-of-bounds elements are skipped.

        With `combine` set to "add", "min" or "max", each element is combined atomically with the one in
        memory.
        """
        if combine not in (None, *COMBINERS):
            raise UnlocatedError(f"a store cannot combine by {combine!r}; choose from {', '.join(COMBINERS)}")
        fitted = self._fitted(value)
        builder().insert(tile.StoreOp(fitted.value, self.base, *self.window(at, fitted.ndim), combine))

    # Single elements.

    def _elements(self, indices: Any, mask: Any, value: Any) -> tuple[list[SSAValue], SSAValue | None, Shape]:
        coordinates = self._coordinates(indices)
        if any(item is None or isinstance(item, slice) for item in coordinates):
            raise UnlocatedError(
                "tiles of indices do not mix with slices; give every axis one, as in wl.arange(n)"
            )
        given = [x for x in (*coordinates, mask, value) if x is not None]
        shape = shapes.broadcast_shape([kind_of(x).shape for x in given])
        operands = []
        for coordinate in coordinates:
            if not (kind := kind_of(coordinate)).dtype.is_integer:
                raise UnlocatedError(f"indices must be integers, not {kind.dtype}; pass a condition as mask=")
            operands.append(
                operand(coordinate, ValueKind(kind.dtype, shape, kind.weak and kind.dtype is i64))
            )
        return operands, None if mask is None else operand(mask, ValueKind(boolean, shape)), shape

    def gather(self, indices: Any, mask: Any = None, fill: Number | None = None) -> Tile:
        """Read the elements at `indices`, which has an integer or a tile of integers for each axis.

        Where `mask` is false, nothing is read, and the result is `fill` or else 0.
        """
        operands, condition, shape = self._elements(indices, mask, fill)
        other = None if fill is None else operand(fill, ValueKind(self.dtype, shape))
        return Tile(builder().value(tile.GatherOp(self.base, operands, shape, condition, other)))

    def scatter(self, indices: Any, value: Number, mask: Any = None) -> None:
        """Write `value` to the elements at `indices`, where `mask` is true."""
        operands, condition, shape = self._elements(indices, mask, value)
        builder().insert(
            tile.ScatterOp(stretch(value, ValueKind(self.dtype, shape)), self.base, operands, condition)
        )

    # Atomics.

    def _atomic_operands(
        self, indices: Any, value: Number, mask: Any
    ) -> tuple[SSAValue, SSAValue, list[SSAValue], SSAValue | None]:
        """The value, view, indices and mask of an atomic."""
        indices = list(shapes.as_tuple(indices))
        if kind_of(value).shape and not _has_tile(indices, larger_than=0):
            value = self._fitted(value)
            self.window(indices, value.ndim)
            for axis in range(-value.ndim, 0):
                indices[axis] = index(indices[axis], "a coordinate") + iota(value.shape, value.ndim + axis)
            for axis, coordinate in enumerate(self._coordinates(indices)):
                inside = (coordinate >= 0) & (coordinate < _query(self.base, tile.DimOp, axis))
                mask = inside if mask is None else cast(mask, boolean) & inside
        operands, condition, shape = self._elements(indices, mask, value)
        return stretch(value, ValueKind(self.dtype, shape)), self.base, operands, condition

    def atomic(self, function: str, indices: Any, value: Number, mask: Any = None) -> Tile:
        """Atomically combine `value` with the elements at `indices`, and return their old values.

        The operation has acquire and release semantics for the whole block, at GPU scope. If the indices are
        all scalars, a tile is applied to the window that starts there, as in `store`.
        """
        return Tile(builder().value(tile.AtomicOp(function, *self._atomic_operands(indices, value, mask))))

    def atomic_cas(self, indices: Any, expected: Number, value: Number, mask: Any = None) -> Tile:
        """Compare and swap: write `value` where the elements have the bits of `expected`.

        Return the old values.
        """
        kind = ValueKind(self.dtype, shapes.broadcast_shape([kind_of(x).shape for x in (expected, value)]))
        new, view, places, condition = self._atomic_operands(indices, Tile(stretch(value, kind)), mask)
        shape = tile.shape_of(new.type)
        old = stretch(
            self._fitted(expected) if len(kind.shape) > len(shape) else expected, ValueKind(self.dtype, shape)
        )
        return Tile(builder().value(tile.AtomicCasOp(old, new, view, places, condition)))

    def atomic_add(self, indices: Any, value: Number, mask: Any = None) -> Tile:
        return self.atomic("add", indices, value, mask)

    def atomic_max(self, indices: Any, value: Number, mask: Any = None) -> Tile:
        return self.atomic("max", indices, value, mask)

    def atomic_min(self, indices: Any, value: Number, mask: Any = None) -> Tile:
        return self.atomic("min", indices, value, mask)

    def _counter(self, at: Any, count: Number) -> tuple[SSAValue, SSAValue, list[SSAValue], SSAValue | None]:
        if not self.dtype.is_integer or tile.dtype_of(self.base.type).bytes < 4:
            raise UnlocatedError(
                f"a counter is an integer of 32 or 64 bits, not {self.dtype}; pass such an array"
            )
        if not kind_of(count).dtype.is_integer:
            raise UnlocatedError(f"a count is an integer, not {kind_of(count).dtype}; convert it")
        return self._atomic_operands(at, count, None)

    def signal(self, index: Any, count: Number = 1, scope: str = "gpu") -> None:
        """Add `count` to a counter, after making all the block's earlier writes visible to the whole GPU.

        With `scope="system"` they are also visible to other GPUs and to the host.
        """
        op = tile.AtomicOp("add", *self._counter(index, count), order="release")
        op.system = _system_flag(scope)
        if op.system and not op.is_signal:
            raise UnlocatedError("a signal at system scope is for one counter; loop for several")
        around = (block.parent_op() for block in current().blocks)
        if current().launch and not any(isinstance(x, warp.RoleOp) and x.single for x in around):
            builder().insert(warp.SyncOp())  # No pass adds barriers to a launch that an expert has written.
        builder().insert(op)

    def wait(self, index: Any, count: Number, scope: str = "gpu") -> None:
        """Block until a counter reaches `count`.

        The writes of the blocks that signalled it are then visible. Those of another GPU need
        `scope="system"` on both sides.
        """
        wanted, view, indices, _ = self._counter(index, count)
        if tile.shape_of(wanted.type):
            raise UnlocatedError(
                "a wait is for one counter and one count; give integers, and loop for several"
            )
        builder().insert(tile.WaitOp(view, indices, wanted)).system = _system_flag(scope)


def _system_flag(scope: object) -> UnitAttr | None:
    if not isinstance(scope, str) or scope not in ("gpu", "system"):
        raise UnlocatedError(f'the scope is {scope!r}; give "gpu" or "system"')
    return UnitAttr() if scope == "system" else None


def _is_whole(item: slice) -> bool:
    return item.start is None and item.stop is None and item.step is None


def _has_tile(items: Sequence[Any], larger_than: int = 1) -> bool:
    return any(isinstance(item, Tile) and item.shape and item.size > larger_than for item in items)


def empty(shape: Any, dtype: Any = f32, zeroed: bool = False) -> View:
    """Allocate a dense array, uninitialised unless `zeroed`, to use as workspace or to return."""
    if current().axes is not None:
        raise UnlocatedError("arrays are allocated before the blocks start; move wl.empty out of the grid")
    extents = [index(extent, "an extent") for extent in shapes.as_tuple(shape)]
    for extent in extents:
        require_extent(extent)
    type = tile.ViewType([None if isinstance(x, Tile) else x for x in extents], as_dtype(dtype).element)
    sizes = [extent.value for extent in extents if isinstance(extent, Tile)]
    return View.of(builder().value(host.AllocOp(type, sizes, zeroed)))
