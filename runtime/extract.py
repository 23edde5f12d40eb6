"""Turns a module at the `ptx` level into a `CompiledPlan`."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from ..dialects import async_copy, host, ptx, tile
from ..dialects.builder import constant_of
from ..dialects.levels import architecture_of
from ..dialects.location import refuse, where
from ..dialects.upstream.constants import is_abridged
from ..lowering.printer import join_kernels, kernel_text
from ..lowering.separate import PendingKernelOp
from ..lowering.statements import Body
from .plan import CompiledPlan, KernelCode, Parameter, PlanRegion, PlanStep
from .writes import written_arguments


def extract(module: ModuleOp, entry: FuncOp) -> CompiledPlan:
    extractor, parameters = _Extractor(), parameters_of(entry)
    body = extractor.region(entry.body.block)
    target = architecture_of(module)
    texts = {op: kernel_text(op) for op in module.ops if isinstance(op, ptx.KernelOp)}
    kernels = [_kernel(op, join_kernels([texts[op]], target)) for op in extractor.kernels]
    whole = join_kernels(list(texts.values()), target)
    return CompiledPlan(
        entry.sym_name.data, target.name, parameters, body, kernels, extractor.constants, whole
    )


def extract_part(
    function: FuncOp, given: Sequence[SSAValue], bodies: dict[ptx.KernelOp, Body]
) -> CompiledPlan:
    """Extract a part of a plan, for the linker. It takes the `given` values, and does not compute them."""
    extractor, known, target = _Extractor(), {value.owner for value in given}, architecture_of(function)
    arguments, (*ops, end) = extractor.number(given), function.body.block.ops
    steps = [extractor.step(op) for op in ops if op not in known]
    body = PlanRegion(arguments, steps, extractor.number(end.operands))
    kernels = [_kernel(op, join_kernels([kernel_text(op, bodies[op])], target)) for op in extractor.kernels]
    return CompiledPlan(function.sym_name.data, target.name, [], body, kernels, extractor.constants, "")


def parameters_of(entry: FuncOp) -> list[Parameter]:
    written = written_arguments(entry)
    return [_parameter(entry, argument, argument.index in written) for argument in entry.args]


def _parameter(entry: FuncOp, argument: SSAValue, written: bool) -> Parameter:
    type = argument.type
    if not isinstance(type, tile.ViewType) and not tile.is_scalar(type):
        raise refuse(entry, f"a caller cannot pass a {type}; take views and scalars")
    shape = type.shape if isinstance(type, tile.ViewType) else None
    return Parameter(argument.name_hint or "", tile.dtype_of(type).name, shape, written)


def _kernel(op: ptx.KernelOp, text: str) -> KernelCode:
    sizes = (op.thread_count, op.cluster_size, op.shared_bytes)
    return KernelCode(op.kernel_name, text, *sizes, op.parameter_bytes, op.error_messages, op.fallback_size)


def _dtype_name(value: SSAValue) -> str:
    return tile.dtype_of(value.type).name


class _Extractor:
    def __init__(self) -> None:
        self.numbers: dict[SSAValue, int] = {}
        self.kernels: dict[ptx.KernelOp, int] = {}
        self.constants: list[bytes] = []

    def number(self, values: Iterable[SSAValue]) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers)) for value in values]

    def region(self, block: Block) -> PlanRegion:
        arguments = self.number(block.args)
        steps = [self.step(op) for op in block.ops if not op.has_trait(IsTerminator)]
        last = block.last_op
        return PlanRegion(
            arguments, steps, self.number(last.operands if last and last.has_trait(IsTerminator) else ())
        )

    def step(self, op: Operation) -> PlanStep:
        name, details = self.meaning(op)
        regions = [self.region(region.block) for region in op.regions if region.blocks]
        return PlanStep(name, self.number(op.results), self.number(op.operands), details, regions)

    def meaning(self, op: Operation) -> tuple[str, dict[str, Any]]:
        match op:
            case arith.ConstantOp() if tile.is_scalar(op.result.type):
                return "number", {"value": constant_of(op.result), "format": _dtype_name(op.result)}
            case scf.IfOp() | scf.WhileOp():
                return op.name.removeprefix("scf."), {}
            case scf.ForOp():
                return "for", {"at": where(op)}
            case tile.DimOp() | tile.StrideOp():
                return op.name.removeprefix("tile."), {"axis": op.axis.data}
            case tile.ViewOp():
                return "view", {}
            case host.ReinterpretOp():
                return "reinterpret", {"format": _dtype_name(op.result), "at": where(op)}
            case tile.AssumeOp() if op.likely:
                return "same", {}
            case tile.AssumeOp() | host.FitsOp():
                assertion = {"unit": op.unit.data if op.unit else None, "align": op.align.data}
                return (
                    ("fits", assertion)
                    if isinstance(op, host.FitsOp)
                    else ("assume", {**assertion, "at": where(op)})
                )
            case host.AllocOp():
                shape, zeroed = tile.ViewType.of(op.result).shape, op.zeroed is not None
                return "alloc", {
                    "shape": shape,
                    "format": _dtype_name(op.result),
                    "zeroed": zeroed,
                    "at": where(op),
                }
            case host.ConstantOp():
                self.constants.append(_bytes_of(op))
                shape, index = tile.ViewType.of(op.result).shape, len(self.constants) - 1
                return "constant", {"shape": shape, "format": _dtype_name(op.result), "index": index}
            case host.AssertOp():
                return "assert", {"message": op.message.data, "at": where(op)}
            case host.ReadOp():
                return "read", {"assumed": op.assumed is not None}
            case host.ProcessorsOp():
                return "processors", {}
            case async_copy.TensorMapOp() if op.im2col:
                return "im2col_map", {"box": op.box, "im2col": op.im2col.data}
            case async_copy.TensorMapOp() if op.tf32:
                return "tf32_map", {"box": op.box, "axis": op.cut and op.cut.data}
            case async_copy.TensorMapOp() if op.cut:
                return "cut_map", {"box": op.box, "axis": op.cut.data}
            case async_copy.TensorMapOp():
                return "tensor_map", {"box": op.box}
            case ptx.LaunchOp():
                kernel = self.kernels.setdefault(op.kernel, len(self.kernels))
                return "launch", {"kernel": kernel, "at": where(op)}
            case PendingKernelOp():
                return "variant", {"number": op.number.data, "stem": op.stem.data}
        function = tile.function_of(op)
        if function == "select":
            return "select", {}
        if function and all(map(tile.is_scalar, op.operand_types)):
            formats = {"source": _dtype_name(op.operands[-1]), "format": _dtype_name(op.results[0])}
            return "apply", {"function": function, **formats}
        raise refuse(op, f"{op.name} cannot run in the host plan; move it into a kernel")


def _bytes_of(op: host.ConstantOp) -> bytes:
    data = op.value.data.data
    if is_abridged(op.value):
        data *= prod(op.value.get_shape())
    # xDSL may hold true as -1, and memory holds it as 1.
    return bytes(map(bool, data)) if _dtype_name(op.result) == "i1" else data
