"""The script that `through_iree` runs. It takes a program on its standard input, and answers in JSON.

IREE parses and verifies the program, and its passes do nearly all the lowering. Its own pipeline for
StableHLO is not used whole. That one reshapes every contraction into a matmul, which would hinder fusion, and
it changes some programs' values: it clamps a scatter's indices, and loses infinities in a top-k. `_prepare`
keeps the other known faults away from the passes that remain.

This file imports nothing of warploom, so that it starts quickly.
"""

import json
import math
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from itertools import count
from typing import Any

ir: Any = import_module("iree.compiler.ir")
PassManager: Any = import_module("iree.compiler.passmanager").PassManager

_TO_PLAIN_STABLEHLO = """
    inline, symbol-dce, iree-stablehlo-preprocessing-flatten-cfg-tuples,
    func.func(chlo-legalize-to-stablehlo, iree-stablehlo-legalize-custom-calls,
              iree-stablehlo-preprocessing-einsum-to-dot-general,
              iree-stablehlo-preprocessing-unfuse-batch-norm)
"""
_STABLEHLO_TO_LINALG = """
    func.func(iree-stablehlo-canonicalize, cse, iree-stablehlo-legalize-control-flow),
    iree-stablehlo-preprocessing-flatten-scf-tuples,
    func.func(canonicalize, iree-stablehlo-canonicalize, cse, iree-stablehlo-legalize-shape-computations,
              iree-stablehlo-to-linalg-ext, chlo-legalize-to-stablehlo),
    iree-stablehlo-to-iree-input, reconcile-unrealized-casts, func.func(canonicalize)
"""

# IREE cannot parse Shardy's ops. They say only where arrays lie, so one GPU can do without them.
_MESH = re.compile(rb"^[ \t]*sdy\.mesh .*", re.MULTILINE)
_PLACEMENT = re.compile(rb"sdy\.(?:sharding_constraint|reshard) (%\S+) <.*>(?: \{.*\})? :")
# TOSA's custom syntax changes between releases. Its form in MLIR 21 and 22 is nearly the generic one.
_TOSA_OP = re.compile(rb"= tosa\.(\w+)\s+((?:%[\w#$.-]+[\s,]*)*)(\{[^{}]*\}\s*:\s*\()")
_TOSA_MODE = re.compile(rb'\b(nan_|rounding_|)mode = "?([A-Z_]+)\b"?')
_PLACING_CALLS = ("Sharding", "LayoutConstraint", "annotate_device_placement")
_GATHER_LISTS = (
    "offset_dims",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
    "start_index_map",
)
_SCATTER_LISTS = (
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims",
)
_LARGEST = {"f32": (2 - 2**-23) * 2**127, "bf16": (2 - 2**-7) * 2**127, "f16": 65504.0}
_NUMBERS = count()


class RefusedError(Exception):
    def __init__(self, op: Any, message: str) -> None:
        super().__init__(message)
        self.place = _place_of(op)


def _place(location: Any) -> tuple[str, int, int] | None:
    """The first file and line in a location, which is the innermost frame of a call stack."""
    if isinstance(location, ir.FileLineColLoc):
        return location.filename, location.start_line, location.start_col
    parts = [getattr(location, name) for name in ("child_loc", "callee", "caller") if hasattr(location, name)]
    return next(filter(None, map(_place, [*parts, *getattr(location, "locations", ())])), None)


def _place_of(op: Any) -> tuple[str, int, int] | None:
    """JAX gives some of its library's ops no line, but locates their function where it was first called."""
    return op and (_place(op.location) or _place_of(op.parent))


def _ops(op: Any) -> list[Any]:
    """The ops inside one, innermost first."""
    inner = (x.operation for region in op.regions for block in region for x in block.operations)
    return [found for nested in inner for found in (*_ops(nested), nested)]


def _run(pipeline: str, module: Any) -> None:
    PassManager.parse(f"builtin.module({' '.join(pipeline.split())})").run(module)


def _replace(op: Any, values: Any) -> None:
    for result, value in zip(op.results, values):
        result.replace_all_uses_with(value)
    op.erase()


def _lower_tosa(module: Any) -> None:
    # Record the unsigned types that a function takes and gives, as IREE does for StableHLO.
    for function in (op for op in _ops(module) if op.name == "func.func"):
        type = function.attributes["function_type"].value
        for key, types in (("arg_attrs", type.inputs), ("res_attrs", type.results)):
            notes = [{"iree.abi.encoding": ir.TypeAttr.get(x)} if "ui" in str(x) else {} for x in types]
            function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(note) for note in notes])
    _run("iree-tosa-input-transformation-pipeline", module)
    del module.attributes["tosa.target_env"]
    # Maxima and minima start from the extreme finite floats, where TOSA says infinities.
    for op in _ops(module):
        pad = op.parent if op.name == "tensor.yield" else None
        if op.name == "linalg.fill" or (pad and any("_max" in use.owner.name for use in pad.result.uses)):
            seed = op.operands[0]
            value: Any = _maker(seed) == "arith.constant" and seed.owner.attributes["value"]
            if isinstance(value, ir.FloatAttr) and abs(value.value) == _LARGEST.get(str(seed.type)):
                infinity = {"value": ir.FloatAttr.get(seed.type, value.value * math.inf)}
                op.operands[0] = ir.Operation.create(
                    "arith.constant", [seed.type], [], infinity, ip=ir.InsertionPoint(op)
                ).result


def _lower_stablehlo(module: Any) -> None:
    for op in _ops(module):
        with ir.InsertionPoint(op), op.location:
            _unwrap(op)
    _run(_TO_PLAIN_STABLEHLO, module)
    for op in _ops(module):
        with ir.InsertionPoint(op), op.location:
            _prepare(op, module)
    _run(_STABLEHLO_TO_LINALG, module)


def _unwrap(op: Any) -> None:
    """Exporters wrap an op that StableHLO lacks: as a composite with a definition, or as a custom call."""
    if op.name == "stablehlo.composite":
        name, settings = "func.call", {"callee": op.attributes["decomposition"]}
    elif op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == "mhlo.topk":
        name, settings = "chlo.top_k", {"k": op.attributes["mhlo.attributes"]["k"]}
        if "largest = false" in str(op.attributes["mhlo.attributes"]):
            return
    else:
        return
    _replace(op, ir.Operation.create(name, [x.type for x in op.results], list(op.operands), settings).results)


def _prepare(op: Any, module: Any) -> None:
    """Rewrite an op that IREE would refuse or get wrong."""
    match op.name.removeprefix("stablehlo."):
        case "optimization_barrier":
            _replace(op, op.operands)
        case "custom_call":
            _custom_call(op)
        case "dot" | "dot_general" | "convolution":
            if "algorithm" in op.attributes:
                _follow_algorithm(op)
            for position in (0, 1):  # IREE would widen unsigned operands as if they had signs.
                _convert_if_unsigned(op, position, op.result.type.element_type)
        case "add" if str(op.result.type.element_type) == "i1":  # IREE's sum of booleans would wrap.
            _replace(op, ir.Operation.create("stablehlo.or", [op.result.type], list(op.operands)).results)
        case "rng":  # IREE's numbers would be evenly spaced, and the same in every call.
            raise RefusedError(op, "stablehlo.rng has no seed; use rng_bit_generator, or jax.random")
        case "convert" if _is_unsigned(op.result) and str(op.operands[0].type) == "tensor<i32>":
            bits = _converted(op.operands[0], _signless(op.result))  # IREE cannot make an extent unsigned.
            _replace(op, ir.Operation.create("stablehlo.bitcast_convert", [op.result.type], [bits]).results)
        case "get_dimension_size":
            _convert_if_unsigned(op, 0, _signless(op.operands[0]))
        case "gather" | "dynamic_gather":
            _widen_indices(op, [1])
            sizes = {key: op.attributes[key] for key in ["slice_sizes"] if key in op.attributes}
            _keep_for_warploom(op, "gather", _dimension_numbers(op, _GATHER_LISTS) | sizes, module)
        case "real_dynamic_slice":
            _slice_as_gather(op, module)
        case "dynamic_slice":
            _widen_indices(op, range(1, len(op.operands)))
        case "dynamic_reshape":
            reshape = ir.Operation.create("tensor.reshape", [op.result.type], list(op.operands))
            _replace(op, reshape.results)
            with ir.InsertionPoint(reshape):
                _move_as_signless(reshape)
        case "dynamic_update_slice":
            _widen_indices(op, range(2, len(op.operands)))
            if not op.result.type.has_static_shape:
                _keep_for_warploom(op, "dynamic_update_slice", {}, module)
        case "reduce_window" if len(op.results) == 1 and (settings := _scan_settings(op)):
            _keep_for_warploom(op, "scan", settings, module)
        case "sort":  # IREE takes no axis that is counted from the end.
            axis = op.attributes["dimension"].value if "dimension" in op.attributes else -1
            op.attributes["dimension"] = ir.Attribute.parse(str(axis % op.operands[0].type.rank))
        case "reverse" | "dynamic_iota":
            _move_as_signless(op)
        case "scatter":
            if len(op.results) > 1:
                raise RefusedError(
                    op, "a scatter into several arrays at once is not supported; use one for each"
                )
            _widen_indices(op, [1])
            unique = "unique_indices" in op.attributes and op.attributes["unique_indices"].value
            settings = _dimension_numbers(op, _SCATTER_LISTS) | {"unique_indices": ir.BoolAttr.get(unique)}
            _keep_for_warploom(op, "scatter", settings, module)
        case "select_and_scatter":
            lists = {key: _per_axis(op, key, [1]) for key in ("window_dimensions", "window_strides")}
            lists["low_padding"] = _per_axis(op, "padding", [0, 0])[::2]
            settings = {key: ir.DenseI64ArrayAttr.get(values) for key, values in lists.items()}
            _keep_for_warploom(op, "select_and_scatter", settings, module)


def _follow_algorithm(op: Any) -> None:
    """Round the operands of a product that asks for 16 bits. Any other algorithm gets full precision."""
    asked = dict(re.findall(r"(\w+) = (\w+)", str(op.attributes["algorithm"])))
    del op.attributes["algorithm"]
    for position, side in enumerate(("lhs", "rhs")):
        if asked["num_primitive_operations"] == "1" and (name := asked[f"{side}_precision_type"]) in (
            "bf16",
            "f16",
        ):
            op.operands[position] = _converted(op.operands[position], ir.Type.parse(name))


def _custom_call(op: Any) -> None:
    target = op.attributes["call_target_name"].value
    if target.startswith("stablehlo.dynamic_"):  # JAX's form of an op whose attributes are symbolic.
        raise RefusedError(op, f"{target} is not supported; lower the function for each concrete shape")
    if target not in _PLACING_CALLS:
        remedy = "use jax.lax.top_k" if target == "ApproxTopK" else "compute this step outside the program"
        raise RefusedError(op, f"the custom call @{target} runs code that is not in the program; {remedy}")
    _replace(op, op.operands)


def _is_unsigned(value: Any) -> bool:
    return str(value.type.element_type).startswith("ui")


def _signless(value: Any) -> Any:
    element = value.type.element_type
    return ir.IntegerType.get_signless(element.width) if _is_unsigned(value) else element


def _converted(value: Any, element: Any) -> Any:
    type = ir.RankedTensorType.get(value.type.shape, element)
    return ir.Operation.create("stablehlo.convert", [type], [value]).result


def _convert_if_unsigned(op: Any, position: int, element: Any) -> None:
    if _is_unsigned(op.operands[position]):
        op.operands[position] = _converted(op.operands[position], element)


def _move_as_signless(op: Any) -> None:
    if _is_unsigned(op.result):
        _convert_if_unsigned(op, 0, _signless(op.result))
        copy = op.clone()
        copy.result.set_type(ir.RankedTensorType.get(op.result.type.shape, _signless(op.result)))
        _replace(op, [_converted(copy.result, op.result.type.element_type)])


def _widen_indices(op: Any, positions: Iterable[int]) -> None:
    """IREE would read unsigned indices as signed, and clamp narrow ones to a limit that has wrapped."""
    for position in positions:
        index = op.operands[position]
        if str(element := index.type.element_type) == "ui64":
            low, high = (ir.Attribute.parse(f"dense<{x}> : tensor<ui64>") for x in (0, 2**62))
            ends = [
                ir.Operation.create("stablehlo.constant", [x.type], [], {"value": x}) for x in (low, high)
            ]
            index = ir.Operation.create(
                "stablehlo.clamp", [index.type], [ends[0].result, index, ends[1].result]
            ).result
        if str(element) not in ("i32", "i64"):
            op.operands[position] = _converted(index, ir.IntegerType.get_signless(64))


def _maker(value: Any) -> str | None:
    return getattr(value.owner, "name", None)


def _slice_as_gather(op: Any, module: Any) -> None:
    """JAX writes a slice's limits as `starts + sizes`. Only the starts may depend on a tensor's elements."""
    array, starts, limits, steps = op.operands
    is_dense = _maker(steps) == "stablehlo.constant" and set(steps.owner.attributes["value"]) == {1}
    if is_dense and _maker(limits) == "stablehlo.add" and limits.owner.operands[0] == starts:
        axes = f"{list(range(array.type.rank))}"
        numbers = ir.Attribute.parse(f"#stablehlo.gather<offset_dims = {axes}, start_index_map = {axes}>")
        operands, settings = [array, starts, limits.owner.operands[1]], {"dimension_numbers": numbers}
        gather = ir.Operation.create("stablehlo.dynamic_gather", [op.result.type], operands, settings)
        _replace(op, gather.results)
        with ir.InsertionPoint(gather):
            _prepare(gather, module)


def _per_axis(op: Any, key: str, default: list[int]) -> list[int]:
    return list(op.attributes[key]) if key in op.attributes else default * op.result.type.rank


def _scan_settings(op: Any) -> dict[str, Any] | None:
    """If each window of a reduction runs from one end of an axis to its own element, the axis and the end."""
    window, padding = _per_axis(op, "window_dimensions", []), _per_axis(op, "padding", [0, 0])
    steps = (_per_axis(op, key, [1]) for key in ("window_strides", "base_dilations", "window_dilations"))
    long, padded = ([k for k, x in enumerate(xs) if x != plain] for xs, plain in ((window, 1), (padding, 0)))
    if len(long) != 1 or len(padded) != 1 or any(x != 1 for own in steps for x in own):
        return None
    axis, is_reversed = divmod(padded[0], 2)
    if [axis] != long or not window[axis] == padding[padded[0]] + 1 == op.operands[0].type.shape[axis]:
        return None
    return {"dimension": ir.Attribute.parse(str(axis)), "reverse": ir.BoolAttr.get(bool(is_reversed))}


def _dimension_numbers(op: Any, lists: Iterable[str]) -> dict[str, Any]:
    """The fields of a gather's or a scatter's attribute. Its text leaves out those that are empty or 0."""
    key = "dimension_numbers" if "dimension_numbers" in op.attributes else "scatter_dimension_numbers"
    given = dict(re.findall(r"(\w+) = (\[.*?\]|\d+)", str(op.attributes[key])))
    return {
        **{key: ir.DenseI64ArrayAttr.get(json.loads(given.get(key, "[]"))) for key in lists},
        "index_vector_dim": ir.Attribute.parse(given.get("index_vector_dim", "0")),
    }


def _keep_for_warploom(op: Any, name: str, settings: dict[str, Any], module: Any) -> None:
    """Replace an op by one of the `hlo` dialect, which IREE leaves alone. Its regions become functions."""
    bodies = ir.ArrayAttr.get([_outlined(region.blocks[0], module) for region in op.regions])
    for position, operand in enumerate(op.operands):
        _convert_if_unsigned(op, position, _signless(operand))
    type = ir.RankedTensorType.get(op.result.type.shape, _signless(op.result))
    result = ir.Operation.create(
        f"hlo.{name}", [type], list(op.operands), settings | {"bodies": bodies}
    ).result
    _replace(op, [_converted(result, op.result.type.element_type)])


def _outlined(block: Any, module: Any) -> Any:
    *_, end = block.operations
    name = f"hlo.body.{next(_NUMBERS)}"
    type = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in end.operands])
    ir.Operation.create("func.return", [], list(end.operands), ip=ir.InsertionPoint(end))
    end.erase()
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(type),
    }
    start = ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
    function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=start)
    block.append_to(function.regions[0])
    for user in _ops(function):  # Constants have been hoisted out of the body.
        for position, value in enumerate(user.operands):
            if _maker(value) == "stablehlo.constant":
                user.operands[position] = value.owner.clone(ir.InsertionPoint(user)).result
    return ir.FlatSymbolRefAttr.get(name)


def _respelled(program: bytes) -> bytes:
    """The program in syntax that IREE parses, with each op still on its line."""

    def mode(found: re.Match[bytes]) -> bytes:
        return b"%smode = #tosa.%smode<%s>" % (found[1], found[1] or b"resize_", found[2])

    program = _TOSA_OP.sub(lambda op: b'= "tosa.%s"(%s) %s' % op.groups(), program)
    program = _TOSA_MODE.sub(mode, program) if b"tosa." in program else program
    return _PLACEMENT.sub(rb"stablehlo.optimization_barrier \1 :", _MESH.sub(b"", program))


def _answer(task: str, program: bytes, refused: dict[str, str]) -> dict[str, Any]:
    if task == "print":
        return {"text": ir.Module.parse(program).operation.get_asm(enable_debug_info=True)}
    parsed = ir.Module.parse(_respelled(program))
    module = parsed.operation
    signatures = [
        (op, " ".join([op.name, *(str(x.type) for x in (*op.operands, *op.results))])) for op in _ops(module)
    ]
    for pattern, message in refused.items():
        for op in (op for op, signature in signatures if re.search(pattern, signature)):
            raise RefusedError(op, f"{op.name}: {message}")
    try:
        (_lower_tosa if task == "tosa" else _lower_stablehlo)(module)
    except ir.MLIRError as error:
        message, place = _diagnostic(error)
        found = re.match(r"failed to legalize operation '([\w.]+)'", message)
        return {"unlowered": found[1] if found else f"op ({message})", "place": place}
    firsts = {op.name: op for op in reversed(_ops(module))}
    places = {name: _place_of(op) for name, op in firsts.items()}
    return {"text": module.get_asm(enable_debug_info=True), "ops": places}


def _diagnostic(error: Any) -> tuple[str, tuple[str, int, int] | None]:
    location, message = None, str(error)
    for first in error.error_diagnostics[:1]:
        location, message = ir.Location.from_attr(first.location.attr), first.message
    return " ".join(message.split())[:500], _place(location)


def main(task: str, refused: str) -> None:
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        try:
            answer = _answer(task, sys.stdin.buffer.read(), json.loads(refused))
        except ir.MLIRError as error:
            message, place = _diagnostic(error)
            if task == "print":
                message = f"cannot read this MLIR bytecode ({message}); save it as text"
            answer = {"error": message, "place": place}
        except RefusedError as error:
            answer = {"error": str(error), "place": error.place}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
