"""Converts one Triton kernel: its parameters, its grid, and the ops that ask about the grid."""

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import IntegerAttr, i32
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, BlockArgument, Region, SSAValue
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from ...dialects import tile
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import require
from ...dialects.triton import ops
from ...dialects.triton.types import DescriptorType, PointerType, shape_of
from ...hardware.architectures import VECTOR_BYTES
from ..analysis.flow import ops_of
from ..rewriting import all_of, erase
from ..tile.specialise import GENERAL
from ..windows.variants import GENERAL_WINDOWS, all_true, choose_variant
from . import arithmetic, control, descriptors, libdevice, matmuls, memory, tensors  # noqa: F401
from .conversion import Conversion, Pointer, Value, converts, unsigned
from .divisions import bound_divisions, index_divisions
from .storages import Storage, reachable_storages


class _Parameters:
    """Gives the host plan its arguments."""

    def __init__(self, kernel: FuncOp, plan: Builder) -> None:
        self.kernel, self.plan, self.storages = kernel, plan, dict[int, Storage]()
        self.multiples: dict[SSAValue, SSAValue] = {}
        """For each integer that is said to be a multiple, the argument that it was rounded from."""

    def setting(self, argument: BlockArgument, name: str) -> int | None:
        attributes = self.kernel.arg_attrs.data[argument.index].data if self.kernel.arg_attrs else {}
        return abs(found.value.data) if isinstance(found := attributes.get(name), IntegerAttr) else None

    def add(self, type: Attribute, name: str | None, divisor: int = 1) -> SSAValue:
        """A new argument. A multiple comes in a form that shows alignment analysis what divides it."""
        plan, element = self.plan, tile.element_of(type)
        require(tile.is_scalar(element), f"cannot take `{name}`, which holds {element}")
        argument = plan.point.block.insert_arg(type, len(plan.point.block.args))
        argument.name_hint = name
        if divisor <= 1 or tile.dtype_of(type).kind != "signed":
            return argument
        rounded = plan.mul(plan.apply("div", argument, divisor), divisor)
        rounded.name_hint, self.multiples[rounded] = name, argument
        return rounded

    def converted(self, argument: BlockArgument) -> SSAValue | Pointer:
        type, name = argument.type, argument.name_hint
        divisor = self.setting(argument, "tt.divisibility") or 1
        if not isinstance(type, PointerType | DescriptorType):
            return self.add(type, name, divisor)
        divisor = VECTOR_BYTES if isinstance(type, DescriptorType) else min(divisor, VECTOR_BYTES)
        if (number := self.setting(argument, "warploom.storage")) in (None, argument.index):
            known = self.setting(argument, "warploom.aligned")
            aligned = bool(known) if known is not None or divisor < VECTOR_BYTES else None
            array = self.add(tile.ViewType([None], type.pointee), name)
            self.storages[argument.index] = Storage(self.plan, array, argument.index, aligned)
        if (storage := self.storages.get(argument.index if number is None else number)) is None:
            raise VerifyException(f"needs an earlier pointer as the storage of `{name}`")
        start = self.plan.constant(0)
        if number is not None:
            elements = divisor // tile.dtype_of(type.pointee).bytes if storage.aligned else 1
            start = self.add(INDEX, name and f"{name}_start", elements)
        return Pointer((storage,), self.plan.constant(storage.number, i32), start)

    def described(self, conversion: Conversion, values: Sequence[SSAValue | Pointer]) -> Iterator[Value]:
        """Complete each descriptor among the arguments, from the extents and the strides that follow it."""
        for argument, value in zip(self.kernel.args, values):
            if isinstance(type := argument.type, DescriptorType) and isinstance(value, Pointer):
                count, padding = 2 * len(shape_of(type.block)), self.setting(argument, "warploom.padding")
                measures = [x for x in values[argument.index + 1 :][:count] if isinstance(x, SSAValue)]
                require(len(measures) == count, "needs a descriptor's extents and strides after it")
                value = descriptors.describe(conversion, value, type, measures, padding)
            yield value


def _add_general_variant(grid: tile.GridOp, multiples: dict[SSAValue, SSAValue]) -> None:
    """Run a copy of the kernel unless its integers are the multiples, and in the ranges, that it assumes."""
    if not (multiples or index_divisions(grid)):
        return
    plan = Builder.before(grid)
    general = Builder.after(grid).insert(grid.clone(dict(multiples)))
    tests = [plan.apply("eq", rounded, argument) for rounded, argument in multiples.items()]
    if tests := tests + list(bound_divisions(grid)):
        choose_variant(plan, all_true(plan, tests), grid, general)
    else:
        erase(general)


def convert_kernel(kernel: FuncOp, axes: int, one_device: bool, tested: bool) -> FuncOp:
    block, name = Block(), "".join(x if x.isascii() and x.isalnum() else "_" for x in kernel.sym_name.data)
    plan = Builder(InsertPoint.at_end(block), kernel.location)
    parameters = _Parameters(kernel, plan)
    values = [parameters.converted(argument) for argument in kernel.args]
    used = [ops.AXES.index(op.axis.data) + 1 for op in ops_of(kernel) if isinstance(op, ops.GridQuery)]
    extents = [parameters.add(INDEX, f"programs_{axis}") for axis in ops.AXES[: max(axes, *used, 1)]]
    label = name + "_" * name.endswith((GENERAL, GENERAL_WINDOWS))  # Those suffixes mark general variants.
    grid = plan.insert(tile.GridOp(label, extents[::-1], [plan.constant(1)] * len(extents)))
    plan.insert(ReturnOp())
    plan.point = InsertPoint.before(grid)  # A storage makes a view there when the body first asks for it.

    pointers: dict[SSAValue, Storage] = {
        x: y.storages[0] for x, y in zip(kernel.args, values) if isinstance(y, Pointer)
    }
    storages = reachable_storages(kernel, pointers)
    conversion = Conversion(plan.at_end(grid.body.block), grid, storages, one_device)
    conversion.block(kernel.body.block, list(parameters.described(conversion, values)))
    _add_general_variant(grid, {} if tested else parameters.multiples)
    function = FuncOp(name, (block.arg_types, ()), Region(block))
    function.location = kernel.location
    for variant in all_of(tile.GridOp, function):
        descriptors.hoist_descriptors(variant)
    return function


def _program_id(conversion: Conversion, axis: int) -> SSAValue:
    coordinates, builder = conversion.grid.body.block.args[::-1], conversion.builder
    return builder.convert(coordinates[axis], i32) if axis < len(coordinates) else builder.constant(0, i32)


@converts(ops.ProgramIdOp)
def _get_program_id(conversion: Conversion, op: ops.ProgramIdOp) -> SSAValue:
    return _program_id(conversion, ops.AXES.index(op.axis.data))


@converts(ops.NumProgramsOp)
def _get_num_programs(conversion: Conversion, op: ops.NumProgramsOp) -> SSAValue:
    return conversion.builder.convert(conversion.grid.extents[::-1][ops.AXES.index(op.axis.data)], i32)


@converts(ops.PrintOp)
def _print(conversion: Conversion, op: ops.PrintOp) -> None:
    builder, program = conversion.builder, [_program_id(conversion, axis) for axis in range(len(ops.AXES))]
    text = "pid ({}, {}, {})" + op.prefix.data.replace("{}", "{ }")
    for number, (argument, is_signed) in enumerate(zip(op.arguments, op.isSigned.get_values())):
        value = conversion.tile(argument) if is_signed else unsigned(builder, conversion.tile(argument))
        operand = f"(operand {number}) " * (len(op.arguments) > 1)
        builder.insert(tile.PrintOp(f"{text}{operand}{{}}", [*program, value]))
    if not op.arguments:
        builder.insert(tile.PrintOp(text, program))


@converts(ops.AssertOp)
def _assert(conversion: Conversion, op: ops.AssertOp) -> None:
    conversion.builder.insert(tile.AssertOp(conversion[op.condition], op.message.data))


@converts("llvm.intr.assume", "gpu.barrier", "ttg.barrier", ops.GridWaitOp, ops.LaunchDependentsOp)
def _hint(conversion: Conversion, op: object) -> None:
    """Kernels and a work tile's accesses happen in order, and the compiler adds the waits that this needs."""
