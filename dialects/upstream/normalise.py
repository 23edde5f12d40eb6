"""Rewrites what was just parsed into the fewer forms that the passes and the interpreter handle."""

from collections.abc import Mapping, Sequence

from xdsl.dialects import arith, bufferization, func, memref, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    DictionaryAttr,
    FunctionType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    ModuleOp,
    StringAttr,
    TensorType,
    UnknownLoc,
    UnrealizedConversionCastOp,
    i1,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.irdl import IRDLOperation
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from ..location import refuse
from . import STOCK_DIALECTS, buffers, constants, linalg, loop_forms
from .expansion import Expansion, Replacement, Sugar
from .shapes import element_of, may_be_equal, shape_of
from .spellings import PERMISSIONS
from .sugar import switch_as_branches
from .through_iree import SIGNED_TYPE

# A resource's blob starts with its alignment, which means nothing once the bytes are copied.
ALIGNMENT_BYTES = 4
EXPANSIONS = {
    "scf.index_switch": switch_as_branches,
    "bufferization.alloc_tensor": buffers.alloc_tensor,
    **loop_forms.EXPANSIONS,
}


def normalise(module: ModuleOp, resources: Mapping[str, bytes]) -> None:
    for op in list(module.walk(region_first=True)):
        _normalise(op, resources)


def _normalise(op: Operation, resources: Mapping[str, bytes]) -> None:
    try:
        _inline_resources(op, resources)
        _drop_permissions(op)
        replacement = _expand(op)
    except VerifyException as error:
        raise refuse(op, f"{op.name}: {error}") from None
    if replacement:
        _replace(op, replacement)
        for new in replacement[0]:
            _normalise(new, resources)


def _inline_resources(op: Operation, resources: Mapping[str, bytes]) -> None:
    for name, value in op.properties.items():
        if isinstance(value, DenseResourceAttr):
            if (handle := value.resource_handle.data) not in resources:
                raise VerifyException(
                    f"the file has no bytes for dense_resource<{handle}>; export it without eliding constants"
                )
            op.properties[name] = constants.from_bytes(value.type, resources[handle][ALIGNMENT_BYTES:])


def _drop_permissions(op: Operation) -> None:
    if isinstance(op, IRDLOperation) and op.dialect_name() in STOCK_DIALECTS:
        for name in PERMISSIONS:
            if name not in op.get_irdl_definition().properties:
                op.properties.pop(name, None)
        rounding = op.properties.pop("roundingmode", None)
        if isinstance(rounding, IntegerAttr) and rounding.value.data != 0:
            raise VerifyException("only the rounding mode to_nearest_even is supported")


def _check_sign_cast(op: UnrealizedConversionCastOp) -> None:
    """Exporters use this cast to hand unsigned integers to `arith`, which takes only signless ones."""
    types = (*op.operand_types, *op.result_types)
    integers = [
        (type.name, shape_of(type), element.bitwidth)
        for type in types
        if isinstance(element := element_of(type), IntegerType) and not isinstance(type, MemRefType)
    ]
    if not (len(op.operands) == len(op.results) == 1 and len(integers) == 2 and len(set(integers)) == 1):
        raise VerifyException("it may only change the signedness of one integer or tensor; use an arith cast")


def _expand(op: Operation) -> Replacement | None:
    if isinstance(op, Sugar) or op.name in EXPANSIONS:
        op.verify(verify_nested_ops=False)
        return op.expand() if isinstance(op, Sugar) else EXPANSIONS[op.name](op)
    if isinstance(op, func.FuncOp) and not op.is_declaration and op.sym_visibility != StringAttr("private"):
        _restore_signs(op)
    if isinstance(op, linalg.NamedOp) and (successor := op.successor()):
        op.verify(verify_nested_ops=False)
        return [successor], successor.results
    if isinstance(op, UnrealizedConversionCastOp):
        _check_sign_cast(op)
    if isinstance(op, bufferization.ToTensorOp | bufferization.MaterializeInDestinationOp):
        return buffers.through_dense_buffer(op)
    if op.name == "ml_program.global":  # Exporters declare a random seed that nothing reads.
        return [], []
    if isinstance(op, linalg.GenericOp) and not op.outs:
        return _with_an_output(op)
    if isinstance(op, scf.ForOp) and any(isinstance(type, MemRefType) for type in op.result_types):
        return _without_fixed_memrefs(op)
    if isinstance(op, linalg.MapOp):
        op.add_output_argument()
    elif any(map(constants.is_abridged, op.properties.values())) and not isinstance(op, memref.GlobalOp):
        return _splat(op)
    elif _is_arithmetic_on_tensors(op):
        return _elementwise(op)
    return None


def _restore_signs(function: func.FuncOp) -> None:
    """Give a function back the unsigned arguments and results that IREE made signless."""
    block = function.body.blocks[0]

    def signed(key: str, values: Sequence[SSAValue]) -> dict[int, Attribute]:
        notes = function.properties.get(key)
        if not isinstance(notes, ArrayAttr) or SIGNED_TYPE not in str(notes):
            return {}
        del function.properties[key]
        types = (note.data.get(SIGNED_TYPE) if isinstance(note, DictionaryAttr) else None for note in notes)
        return {k: type for k, (type, x) in enumerate(zip(types, values)) if type and type != x.type}

    def cast(value: SSAValue, type: Attribute, point: InsertPoint) -> Operation:
        Rewriter.insert_op(op := UnrealizedConversionCastOp.get([value], [type]), point)
        op.location = function.location
        return op

    if (end := block.last_op) is None:
        return
    casts: list[Operation] = []
    for position, type in signed("arg_attrs", block.args).items():
        old = block.args[position]
        new = block.insert_arg(type, position)
        new.name_hint = old.name_hint
        casts.append(cast(new, old.type, InsertPoint.at_start(block)))
        old.replace_all_uses_with(casts[-1].results[0])
        block.erase_arg(old)
    for position, type in signed("res_attrs", end.operands).items():
        casts.append(cast(end.operands[position], type, InsertPoint.before(end)))
        end.operands[position] = casts[-1].results[0]
    if casts:
        function.function_type = FunctionType.from_lists(block.arg_types, end.operand_types)
    for op in casts:
        _normalise(op, {})


def _without_fixed_memrefs(op: scf.ForOp) -> Replacement | None:
    """Remove the memrefs that a loop carries unchanged, which bufferisation leaves behind."""
    op.verify(verify_nested_ops=False)
    block, results = op.body.block, list(op.iter_args)
    end = block.last_op
    assert end is not None
    carried = list(zip(block.args[1:], end.operands, op.iter_args))
    kept = [
        k for k, (old, new, _) in enumerate(carried) if old is not new or not isinstance(old.type, MemRefType)
    ]
    if len(kept) == len(carried):
        return None
    end.operands = [end.operands[k] for k in kept]
    for old, _, first in (parts for k, parts in enumerate(carried) if k not in kept):
        old.replace_all_uses_with(first)
        block.erase_arg(old)
    loop = scf.ForOp(op.lb, op.ub, op.step, [results[k] for k in kept], op.detach_region(0))
    for k, result in zip(kept, loop.results):
        results[k] = result
    return [loop], results


def _with_an_output(op: linalg.GenericOp) -> Replacement:
    """Add a dummy output to a generic that has none. Canonicalisation leaves those if the body asserts."""
    op.get_irdl_definition().verify(op)
    op.verify_maps()
    sources, end = op.loop_sources(), op.body.block.last_op
    if op.results or not isinstance(end, linalg.YieldOp):
        raise VerifyException("with no `outs` it has no results, and its body must end in linalg.yield")
    shape = [shape_of(operand.type)[axis] for operand, axis in sources]
    builder = Expansion.start()
    sizes = [builder.size(*source) for source, extent in zip(sources, shape) if extent == DYNAMIC_INDEX]
    if any(isinstance(type, MemRefType) for type in op.operand_types):
        scratch = builder.value(memref.AllocOp(sizes, [], MemRefType(i1, shape)))
    else:
        scratch = builder.value(tensor.EmptyOp(sizes, TensorType(i1, shape)))
    end.operands = [*end.operands, op.body.block.insert_arg(i1, len(op.body.block.args))]
    maps = [*op.maps(), AffineMap.identity(len(shape))]
    parallel = [linalg.Iterator.PARALLEL] * len(shape)
    builder.insert(linalg.GenericOp(op.ins, [scratch], op.detach_region(0), maps, parallel))
    return builder.replacement(op, [])


def _splat(op: Operation) -> Replacement:
    value = op.properties.get("value")
    if not (isinstance(op, arith.ConstantOp) and isinstance(value, DenseIntOrFPElementsAttr)):
        raise VerifyException(f"a splat here may have at most {constants.MAX_STORED_SPLAT} elements")
    scalar = arith.ConstantOp(constants.first_element(value))
    splat = tensor.SplatOp.create(operands=[scalar.result], result_types=op.result_types)
    return [scalar, splat], splat.results


def _is_arithmetic_on_tensors(op: Operation) -> bool:
    if op.dialect_name() not in ("arith", "math", "builtin") or not op.results:
        return False
    # A scalar condition picks a whole tensor: that is not elementwise.
    deciding = op.operand_types[:1] if isinstance(op, arith.SelectOp) else op.operand_types
    return any(isinstance(type, TensorType) for type in deciding)


def _elementwise(op: Operation) -> Replacement:
    """The same op on scalars, inside a `linalg.generic`."""
    model = op.operands[0]
    shape = shape_of(model.type)
    for type in (*op.operand_types, *op.result_types):
        if not isinstance(type, TensorType) or not may_be_equal(shape, shape_of(type)):
            raise VerifyException(f"mismatched shapes: {model.type} and {type}")
    builder, outputs = Expansion.start(), list[SSAValue]()
    for type in op.result_types:
        sizes = [builder.size(model, axis) for axis, x in enumerate(shape_of(type)) if x == DYNAMIC_INDEX]
        outputs.append(builder.value(tensor.EmptyOp(sizes, type)))
    block = Block(arg_types=[element_of(value.type) for value in (*op.operands, *outputs)])
    scalar = op.create(
        operands=block.args[: len(op.operands)],
        result_types=[element_of(type) for type in op.result_types],
        properties=dict(op.properties),
    )
    block.add_ops([scalar, linalg.YieldOp(*scalar.results)])
    maps = [AffineMap.identity(len(shape))] * len(block.args)
    generic = linalg.GenericOp(
        op.operands, outputs, Region(block), maps, [linalg.Iterator.PARALLEL] * len(shape)
    )
    return builder.replacement(op, builder.insert(generic).results)


def _replace(op: Operation, replacement: Replacement) -> None:
    ops, results = replacement
    for new in ops:
        for nested in new.walk():
            if isinstance(nested.location, UnknownLoc):
                nested.location = op.location
    Rewriter.replace_op(op, ops, results, safe_erase=False)
