"""The ops of StableHLO that warploom lowers itself, because IREE refuses or miscomputes some of their forms.

`iree_process` moves them from `stablehlo` to `hlo`, so that IREE lowers only the contents of their regions.
They mean what https://openxla.org/stablehlo/spec says, and StableHLO's verifier has already checked them.
"""

from abc import ABC
from collections.abc import Sequence
from typing import cast

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    BoolAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    IntegerAttr,
    SymbolRefAttr,
    TensorType,
    i32,
)
from xdsl.ir import Block, Dialect, SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    result_def,
    var_operand_def,
)
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import VerifyException

from . import tm_tensor
from .expansion import Expansion, Replacement, Sugar, Values, replaced
from .iree_linalg_ext import combining
from .shapes import element_of, shape_of


class _WithBodies(Sugar, ABC):
    """Each of its regions has become a private function."""

    bodies = attr_def(ArrayAttr[SymbolRefAttr])

    def body(self, position: int) -> Block:
        function = SymbolTable.lookup_symbol(self, self.bodies.data[position])
        if not isinstance(function, func.FuncOp):
            raise VerifyException(f"there is no function {self.bodies.data[position]}")
        return function.body.block


def _start(builder: Expansion, indices: SSAValue, row: Values, vector: int, column: int) -> SSAValue:
    """One index of a gather or a scatter. With one index in each row, the axis of columns may be absent."""
    where = [*row[:vector], column, *row[vector:]][: len(shape_of(indices.type))]
    return builder.cast_index(builder.extract(indices, where))


def _clamped(builder: Expansion, start: SSAValue, size: SSAValue, extent: SSAValue) -> SSAValue:
    """The nearest start at which a slice fits."""
    return builder.apply("min", builder.apply("max", start, 0), builder.sub(extent, size))


@irdl_op_definition
class GatherOp(_WithBodies):
    """It becomes a `linalg.generic`. The sizes of its slices are an attribute, or else a third operand."""

    name = "hlo.gather"

    operand = operand_def(TensorType)
    indices = operand_def(TensorType)
    dynamic_sizes = opt_operand_def(TensorType)
    slice_sizes = opt_attr_def(DenseArrayBase[I64])
    offset_dims = attr_def(DenseArrayBase[I64])
    collapsed_slice_dims = attr_def(DenseArrayBase[I64])
    operand_batching_dims = attr_def(DenseArrayBase[I64])
    start_indices_batching_dims = attr_def(DenseArrayBase[I64])
    start_index_map = attr_def(DenseArrayBase[I64])
    index_vector_dim = attr_def(IntegerAttr[I64])
    result = result_def(TensorType)

    def expand(self) -> Replacement:
        builder, shape, vector = (
            Expansion.start(),
            shape_of(self.result.type),
            self.index_vector_dim.value.data,
        )
        extents, offsets = builder.sizes(self.operand), self.offset_dims.get_values()
        batching = dict(
            zip(self.operand_batching_dims.get_values(), self.start_indices_batching_dims.get_values())
        )
        absent = {*self.collapsed_slice_dims.get_values(), *batching}
        # For each axis of the operand that slices extend along, the axis of the result that does.
        window = dict(zip(sorted(set(range(len(extents))) - absent), offsets))
        batch = [axis for axis in range(len(shape)) if axis not in offsets]
        sizes = dict(zip(batch, (x for axis, x in enumerate(builder.sizes(self.indices)) if axis != vector)))
        for axis, own in window.items():
            if self.dynamic_sizes and shape[own] == DYNAMIC_INDEX:
                sizes[own] = builder.cast_index(builder.extract(self.dynamic_sizes, [axis]))
            else:
                sizes[own] = builder.constant(
                    self.slice_sizes.get_values()[axis] if self.slice_sizes else shape[own]
                )

        def element(b: Expansion, at: Values) -> SSAValue:
            row = [at[axis] for axis in batch]
            starts = {axis: row[other - (other > vector)] for axis, other in batching.items()}
            for column, axis in enumerate(self.start_index_map.get_values()):
                size = sizes[window[axis]] if axis in window else b.constant(1)
                starts[axis] = _clamped(b, _start(b, self.indices, row, vector, column), size, extents[axis])
            within = (at[window[axis]] if axis in window else 0 for axis in range(len(extents)))
            return b.extract(self.operand, [b.add(starts.get(axis, 0), x) for axis, x in enumerate(within)])

        return builder.replacement(self, [builder.generate([sizes[k] for k in range(len(shape))], element)])


@irdl_op_definition
class ScanOp(_WithBodies):
    """A `reduce_window` that is a cumulative sum, or the like. It becomes `tm_tensor.scan`."""

    name = "hlo.scan"

    operand = operand_def(TensorType)
    initial = operand_def(TensorType)
    dimension = attr_def(IntegerAttr[I64])
    reverse = attr_def(BoolAttr)
    result = result_def(TensorType)

    def expand(self) -> Replacement:
        builder, axis, element = Expansion.start(), self.dimension.value.data, element_of(self.operand.type)
        sizes = builder.sizes(self.operand)

        def in_order(b: Expansion, array: SSAValue, at: Values) -> SSAValue:
            place = b.sub(b.sub(sizes[axis], 1), at[axis]) if self.reverse.value.data else at[axis]
            return b.extract(array, replaced(at, axis, place))

        terms = builder.generate(sizes, lambda b, at: in_order(b, self.operand, at))
        outputs = [builder.empty(sizes, element), builder.empty(replaced(sizes, axis), element)]
        scan = builder.insert(
            tm_tensor.ScanOp([terms], outputs, combining(builder, self.body(0)), axis, True)
        )

        def with_initial(b: Expansion, at: Values) -> SSAValue:
            return b.call(self.body(0), [b.extract(self.initial, ()), in_order(b, scan.results[0], at)])[0]

        return builder.replacement(self, [builder.generate(sizes, with_initial)])


@irdl_op_definition
class ScatterOp(_WithBodies):
    """It becomes `tm_tensor.scatter`. As in XLA, a window that does not fit is skipped whole.

    The last axes that every window covers in full stay a window. Along the others, each element of a window
    becomes an update of its own.
    """

    name = "hlo.scatter"

    original = operand_def(TensorType)
    indices = operand_def(TensorType)
    updates = operand_def(TensorType)
    update_window_dims = attr_def(DenseArrayBase[I64])
    inserted_window_dims = attr_def(DenseArrayBase[I64])
    input_batching_dims = attr_def(DenseArrayBase[I64])
    scatter_indices_batching_dims = attr_def(DenseArrayBase[I64])
    scatter_dims_to_operand_dims = attr_def(DenseArrayBase[I64])
    index_vector_dim = attr_def(IntegerAttr[I64])
    unique_indices = attr_def(BoolAttr)
    result = result_def(TensorType)

    def expand(self) -> Replacement:
        builder, shape, given = Expansion.start(), shape_of(self.original.type), shape_of(self.updates.type)
        extents, sizes = builder.sizes(self.original), builder.sizes(self.updates)
        batching = dict(
            zip(self.input_batching_dims.get_values(), self.scatter_indices_batching_dims.get_values())
        )
        absent = {*self.inserted_window_dims.get_values(), *batching}
        # For each axis of the original that windows extend along, the axis of the updates that does.
        window = dict(zip(sorted(set(range(len(shape))) - absent), self.update_window_dims.get_values()))
        if len(window) == len(given) and (result := self._as_slice(builder, window)):
            return builder.replacement(self, [result])
        depth = len(shape)
        while depth > 1 and depth - 1 in window and 0 <= shape[depth - 1] == given[window[depth - 1]]:
            depth -= 1
        whole = [window[axis] for axis in range(depth, len(shape))]
        batch = [axis for axis in range(len(given)) if axis not in window.values()]
        spread = [*batch, *(window[axis] for axis in window if axis < depth)]
        count, vector = builder.product([sizes[axis] for axis in spread]), self.index_vector_dim.value.data

        def positions(b: Expansion, row: SSAValue) -> dict[int, SSAValue]:
            return dict(zip(spread, b.unflatten(row, [sizes[axis] for axis in spread])))

        def update(b: Expansion, at: Values) -> SSAValue:
            own = positions(b, at[0]) | dict(zip(whole, at[1:]))
            return b.extract(self.updates, [own[axis] for axis in range(len(given))])

        def place(b: Expansion, at: Values) -> SSAValue:
            own, starts, fits = positions(b, at[0]), dict[int, SSAValue](), list[SSAValue]()
            row = [own[axis] for axis in batch]
            for column, axis in enumerate(self.scatter_dims_to_operand_dims.get_values()):
                starts[axis] = _start(b, self.indices, row, vector, column)
                room = (
                    b.sub(extents[axis], b.sub(sizes[window[axis]], 1)) if axis in window else extents[axis]
                )
                fits.append(b.below(starts[axis], room))
            starts |= {axis: row[other - (other > vector)] for axis, other in batching.items()}
            index = b.constant(0)
            for axis in range(depth):
                offset = b.add(starts.get(axis, 0), own[window[axis]] if axis in window else 0)
                index = b.select(b.apply("eq", at[1], axis), offset, index)
            return b.select(b.all_of(fits), index, -1)

        rows = builder.generate([count, *(sizes[axis] for axis in whole)], update)
        places = builder.generate([count, depth], place)
        body = combining(builder, self.body(0), swapped=True)
        unique = bool(self.unique_indices.value.data)
        scatter = tm_tensor.ScatterOp(
            rows, places, self.original, range(depth), unique, body, skips_outside=True
        )
        return builder.replacement(self, builder.insert(scatter).results)

    def _as_slice(self, builder: Expansion, window: dict[int, int]) -> SSAValue | None:
        """One window at a constant place, as in `x.at[1:-1].set(y)`, is a slice, which readers can fuse."""
        source, shape, given = self.indices.owner, shape_of(self.original.type), shape_of(self.updates.type)
        if not isinstance(source, arith.ConstantOp) or not isinstance(source.value, DenseIntOrFPElementsAttr):
            return None
        numbers = cast(Sequence[int], source.value.get_values())
        place = dict(zip(self.scatter_dims_to_operand_dims.get_values(), numbers))
        starts = [place.get(axis, 0) for axis in range(len(shape))]
        sizes = [given[window[axis]] if axis in window else 1 for axis in range(len(shape))]
        if not all(0 <= start < start + size <= extent for start, size, extent in zip(starts, sizes, shape)):
            return None

        def updated(b: Expansion, at: Values) -> SSAValue:
            old = b.extract(self.original, list(map(b.add, at, starts)))
            return b.call(self.body(0), [old, b.extract(self.updates, [at[axis] for axis in window])])[0]

        part = builder.generate(sizes, updated)
        return builder.value(tensor.InsertSliceOp.get(part, self.original, sizes, starts, [1] * len(shape)))


@irdl_op_definition
class SelectAndScatterOp(_WithBodies):
    """The gradient of max pooling. Windows select elements, and then elements gather from their windows."""

    name = "hlo.select_and_scatter"

    operand = operand_def(TensorType)
    source = operand_def(TensorType)
    initial = operand_def(TensorType)
    window_dimensions = attr_def(DenseArrayBase[I64])
    window_strides = attr_def(DenseArrayBase[I64])
    low_padding = attr_def(DenseArrayBase[I64])
    result = result_def(TensorType)

    def expand(self) -> Replacement:
        builder, window = Expansion.start(), self.window_dimensions.get_values()
        extents, counts = builder.sizes(self.operand), builder.sizes(self.source)
        axes = list(zip(self.window_strides.get_values(), self.low_padding.get_values()))

        def selected(b: Expansion, at: Values) -> SSAValue:
            def compete(b: Expansion, number: SSAValue, best: Values) -> Values:
                offsets = zip(at, b.unflatten(number, window), axes)
                place = [b.add(b.mul(i, stride), b.sub(offset, low)) for i, offset, (stride, low) in offsets]

                def inside(b: Expansion) -> Values:
                    value = b.extract(self.operand, place)
                    (stays,) = b.call(self.body(0), [best[1], value])
                    stays = b.apply("and", b.apply("ge", best[0], 0), stays)
                    return b.select(stays, best[0], b.cast_index(number, i32)), b.select(
                        stays, best[1], value
                    )

                return b.branch(b.all_of(list(map(b.below, place, extents))), inside, lambda _: best)

            none = b.constant(-1, i32), b.constant(0, element_of(self.operand.type))
            return b.loop(0, b.product(window), 1, none, compete)[0]

        winners = builder.generate(counts, selected)
        overlaps = [-(-size // stride) for size, (stride, _) in zip(window, axes)]

        def gathered(b: Expansion, at: Values) -> SSAValue:
            def collect(b: Expansion, number: SSAValue, total: Values) -> Values:
                which, offset, holds = list[SSAValue](), b.constant(0), list[SSAValue]()
                for i, back, size, count, (stride, low) in zip(
                    at, b.unflatten(number, overlaps), window, counts, axes
                ):
                    padded = b.add(i, low)
                    which.append(b.sub(b.apply("div", padded, stride), back))
                    within = b.add(b.apply("rem", padded, stride), b.mul(back, stride))
                    holds += [b.below(which[-1], count), b.below(within, size)]
                    offset = b.add(b.mul(offset, size), within)

                def inside(b: Expansion) -> SSAValue:
                    (more,) = b.call(self.body(1), [total[0], b.extract(self.source, which)])
                    return b.select(
                        b.apply("eq", b.extract(winners, which), b.cast_index(offset, i32)), more, total[0]
                    )

                return [b.choose(b.all_of(holds), inside, total[0])]

            return b.loop(0, b.product(overlaps), 1, [b.extract(self.initial, ())], collect)[0]

        return builder.replacement(self, [builder.generate(extents, gathered)])


@irdl_op_definition
class DynamicUpdateSliceOp(_WithBodies):
    """It becomes `tensor.insert_slice`, at the nearest place where the update fits."""

    name = "hlo.dynamic_update_slice"

    original = operand_def(TensorType)
    update = operand_def(TensorType)
    starts = var_operand_def(TensorType)
    result = result_def(TensorType)

    def expand(self) -> Replacement:
        builder, shape = Expansion.start(), shape_of(self.update.type)
        sizes = builder.sizes(self.update)
        offsets = [
            _clamped(builder, builder.cast_index(builder.extract(start, ())), size, extent)
            for start, size, extent in zip(self.starts, sizes, builder.sizes(self.original))
        ]
        dynamic = [size for size, extent in zip(sizes, shape) if extent == DYNAMIC_INDEX]
        lists = [DYNAMIC_INDEX] * len(shape), shape, [1] * len(shape)
        insert = tensor.InsertSliceOp.get(
            self.update, self.original, lists[1], lists[0], lists[2], offsets, dynamic
        )
        return builder.replacement(self, builder.insert(insert).results)


Hlo = Dialect("hlo", [DynamicUpdateSliceOp, GatherOp, ScanOp, ScatterOp, SelectAndScatterOp])
