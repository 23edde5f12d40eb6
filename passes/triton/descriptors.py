"""Rules for tensor descriptors. A descriptor is a view, and each of its blocks is a window."""

from collections.abc import Sequence
from math import nan

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import INDEX, constant_of
from ...dialects.definition import require
from ...dialects.triton import memory
from ...dialects.triton.types import DescriptorType, shape_of
from ...hardware.architectures import VECTOR_BYTES
from ..rewriting import all_of, replace
from ..windows.variants import all_true
from .conversion import Conversion, Descriptor, Pointer, converts, hoist

PAD_WITH_NAN = 2


def describe(
    conversion: Conversion,
    base: Pointer,
    type: DescriptorType,
    measures: Sequence[SSAValue],
    padding: int | None,
) -> Descriptor:
    """`measures` are the extents and then the strides. Triton requires the last stride to be 1."""
    require(
        len(base.storages) == 1,
        "needs to know which tensor its base points into; make one descriptor for each",
    )
    builder, rank = conversion.builder, len(measures) // 2
    numbers = [*(builder.convert(x, INDEX) for x in measures[:-1]), builder.constant(1)]
    array = base.storages[0].view(type.pointee)
    view = builder.value(tile.ViewOp(array, base.start, numbers[:rank], numbers[rank:], [None] * rank))
    view = builder.value(tile.AssumeOp(view, rank - 1, VECTOR_BYTES, likely=True))
    return Descriptor(view, builder.constant(nan if padding == PAD_WITH_NAN else 0, type.pointee))


def hoist_descriptors(grid: tile.GridOp) -> None:
    """Move those that are the same in every program to the host plan, where they can have tensor maps."""
    for aligned in all_of(tile.AssumeOp, grid):
        if not hoist(aligned.result, grid):
            replace(aligned, aligned.view)  # Only the host plan can test the alignment.


@converts(memory.MakeDescriptorOp)
def _make(conversion: Conversion, op: memory.MakeDescriptorOp) -> Descriptor:
    padding = found.value.data if isinstance(found := op.attributes.get("padding"), IntegerAttr) else None
    measures = [conversion[x] for x in (*op.sizes, *op.strides)]
    return describe(conversion, conversion.pointer(op.base), op.result.type, measures, padding)


def _descriptor(conversion: Conversion, value: SSAValue) -> tuple[Descriptor, tuple[int, ...]]:
    """A descriptor, with the shape of its blocks."""
    descriptor, type = conversion.values[value], value.type
    assert isinstance(descriptor, Descriptor) and isinstance(type, DescriptorType)
    return descriptor, shape_of(type.block)


def _coordinates(conversion: Conversion, at: Sequence[SSAValue]) -> list[SSAValue]:
    return [conversion.builder.convert(conversion[x], INDEX) for x in at]


@converts(memory.DescriptorLoadOp)
def _load(conversion: Conversion, op: memory.DescriptorLoadOp) -> SSAValue:
    builder, ((view, fill), shape) = conversion.builder, _descriptor(conversion, op.descriptor)
    kept = len(result := shape_of(op.result.type))  # Triton drops leading axes of extent 1.
    axes = range(len(shape) - kept, len(shape))
    fill = None if constant_of(fill) == 0 else fill
    return builder.value(tile.LoadOp(view, _coordinates(conversion, op.at), axes, result, fill))


@converts(memory.DescriptorStoreOp, memory.DescriptorReduceOp)
def _store(conversion: Conversion, op: memory.DescriptorWrite) -> None:
    (view, _), shape = _descriptor(conversion, op.descriptor)
    value, combine = conversion.tile(op.value), None
    if isinstance(op, memory.DescriptorReduceOp):
        combine, type = op.function.data, op.descriptor.type
        assert isinstance(type, DescriptorType)
        is_unsigned = str(type.block.element_type).startswith("ui")
        require(
            combine == "add" or not is_unsigned,
            f"has no `{combine}` on unsigned integers; use tl.atomic_{combine}",
        )
    axes = range(len(shape) - len(shape_of(op.value.type)), len(shape))
    conversion.builder.insert(tile.StoreOp(value, view, _coordinates(conversion, op.at), axes, combine))


def _rows(
    conversion: Conversion, op: memory.DescriptorGatherOp | memory.DescriptorScatterOp, shape: Sequence[int]
) -> tuple[SSAValue, list[SSAValue], SSAValue]:
    """The view, the indices of the rows' elements, and the mask of those that are inside the view."""
    builder, view = conversion.builder, _descriptor(conversion, op.descriptor)[0].view
    rows = builder.broadcast(builder.reshape(conversion.tile(op.rows), (shape[0], 1)), shape)
    indices = [rows, builder.add(builder.value(tile.IotaOp(shape, 1)), conversion[op.column])]
    indices = [builder.convert(x, INDEX) for x in indices]
    tests = [builder.apply("ge", x, 0) for x in indices]
    tests += [builder.apply("lt", x, builder.dim(view, axis)) for axis, x in enumerate(indices)]
    return view, indices, all_true(builder, tests)


@converts(memory.DescriptorGatherOp)
def _gather(conversion: Conversion, op: memory.DescriptorGatherOp) -> SSAValue:
    view, indices, mask = _rows(conversion, op, shape := shape_of(op.result.type))
    fill = _descriptor(conversion, op.descriptor)[0].fill
    return conversion.builder.value(tile.GatherOp(view, indices, shape, mask, fill))


@converts(memory.DescriptorScatterOp)
def _scatter(conversion: Conversion, op: memory.DescriptorScatterOp) -> None:
    view, indices, mask = _rows(conversion, op, shape_of(op.value.type))
    conversion.builder.insert(tile.ScatterOp(conversion.tile(op.value), view, indices, mask))
