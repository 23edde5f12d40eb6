"""Rules for constants and for the elementwise ops of `arith`, `math` and `tt`."""

from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr, IntegerType, f64, i1, i8
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.definition import require
from ...dialects.tile.functions import FUNCTIONS
from ...dialects.triton import borrowed, ops
from ...dialects.triton.types import element_of
from ...dialects.upstream.constants import first_element
from .conversion import Conversion, bitcast, converts, unsigned

_MATH = "ceil floor cos sin erf exp exp2 log log2 sqrt rsqrt fma"
# The function of `tile.elementwise` that each op applies, if it reads integers as signed, and as unsigned.
SIGNED = {
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}i": name for name in ("and", "or", "xor", "shl")},
    **{f"arith.{name}si": name for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}f": name for name in ("div", "rem", "neg", "minnum", "maxnum")},
    **{f"math.{name}": name for name in _MATH.split()},
    **dict.fromkeys(("math.absf", "math.absi"), "abs"),
    "arith.minimumf": "min",
    "arith.maximumf": "max",
    "tt.precise_sqrt": "sqrt",
    "tt.approx_divf": "div",
}
UNSIGNED = {
    **{f"arith.{name}ui": name for name in ("div", "rem", "min", "max", "shr")},
    "tt.mulhiui": "mulhi",
}
_NEGATIONS = {"ugt": "le", "uge": "lt", "ult": "ge", "ule": "gt"}


@converts(arith.ConstantOp)
def _constant(conversion: Conversion, op: arith.ConstantOp) -> SSAValue:
    if isinstance(value := op.value, DenseIntOrFPElementsAttr):
        data, size = value.data.data, value.get_element_type().compile_time_size
        require(data == data[:size] * len(value), "needs a tensor whose elements are all equal")
        value = first_element(value)
    assert isinstance(value, IntegerAttr | FloatAttr)
    return conversion.builder.constant(value.value.data, element_of(op.result.type))


def _widened(builder: Builder, value: SSAValue, is_signed: bool) -> SSAValue:
    """An integer that can be computed on. As a signed number, true is -1."""
    if tile.element_of(value.type) == i1:
        return builder.apply("neg", builder.convert(value, i8)) if is_signed else builder.convert(value, i8)
    return value if is_signed else unsigned(builder, value)


def _narrowed(builder: Builder, value: SSAValue, element: Attribute) -> SSAValue:
    """Convert as MLIR does, which keeps only the lowest bit for an i1."""
    if element == i1 and tile.element_of(value.type) != i1:
        value = builder.apply("and", builder.convert(value, i8), 1)
    return builder.convert(value, element)


@converts(*SIGNED, *UNSIGNED)
def _function(conversion: Conversion, op: Operation) -> SSAValue:
    builder, function = conversion.builder, SIGNED.get(op.name) or UNSIGNED[op.name]
    operands = [conversion[x] for x in op.operands]
    if function not in ("and", "or", "xor"):
        operands = [_widened(builder, x, op.name in SIGNED) for x in operands]
    require(len(operands) == FUNCTIONS[function].arity, "has the wrong number of operands")
    return _narrowed(builder, builder.apply(function, *operands), element_of(op.results[0].type))


@converts("arith.cmpi")
def _compare_integers(conversion: Conversion, op: borrowed.Elementwise) -> SSAValue:
    builder, predicate = conversion.builder, op.test
    operands = [conversion[x] for x in op.operands]
    if predicate not in ("eq", "ne"):
        operands = [_widened(builder, x, predicate[0] == "s") for x in operands]
    return builder.apply(predicate[-2:], *operands)


@converts("arith.cmpf")
def _compare_floats(conversion: Conversion, op: borrowed.Elementwise) -> SSAValue:
    apply, (x, y) = conversion.builder.apply, (conversion[x] for x in op.operands)
    match predicate := op.test:
        case "oeq" | "ogt" | "oge" | "olt" | "ole" | "une":
            return apply(predicate[1:], x, y)
        case "one" | "ueq":
            result = apply("or", apply("lt", x, y), apply("gt", x, y))
        case "ord" | "uno":
            result = apply("and", apply("eq", x, x), apply("eq", y, y))
        case _:
            require(predicate in _NEGATIONS, f"does not know the predicate `{predicate}`")
            result = apply(_NEGATIONS[predicate], x, y)
    return apply("not", result) if predicate[0] == "u" else result


@converts(*borrowed.CASTS)
def _cast(conversion: Conversion, op: borrowed.Elementwise) -> SSAValue:
    builder, value, element = conversion.builder, conversion[op.operands[0]], element_of(op.result.type)
    if op.name == "arith.bitcast":
        return bitcast(builder, value, element)
    if op.name in ("arith.extui", "arith.uitofp"):
        value = unsigned(builder, value)
    elif op.name == "arith.fptoui":
        value = builder.convert(value, tile.element_of(unsigned(builder, builder.constant(0, element)).type))
    else:
        value = _widened(builder, value, True)
    return _narrowed(builder, value, element)


def towards_zero(builder: Builder, value: SSAValue, element: Attribute) -> SSAValue:
    """Convert to a narrower float. Where the nearest one is further from zero, take the one before it."""
    nearest, bits = builder.convert(value, element), IntegerType(8 * tile.dtype_of(element).bytes)
    back = builder.convert(nearest, tile.element_of(value.type))
    away = builder.apply("gt", builder.apply("abs", back), builder.apply("abs", value))
    return bitcast(
        builder, builder.sub(bitcast(builder, nearest, bits), builder.convert(away, bits)), element
    )


@converts(ops.FpToFpOp)
def _convert_float(conversion: Conversion, op: ops.FpToFpOp) -> SSAValue:
    builder, value, element = conversion.builder, conversion[op.source], element_of(op.result.type)
    tile.dtype_of(element)
    truncates = op.rounding is not None and op.rounding.data == "rtz"
    return towards_zero(builder, value, element) if truncates else builder.convert(value, element)


def correctly_rounded(builder: Builder, function: str, *operands: SSAValue) -> SSAValue:
    """An f32 operation that is neither approximated nor fused. In f64, rounding twice does it no harm."""
    wide = builder.apply(function, *(builder.convert(x, f64) for x in operands))
    return builder.convert(wide, tile.element_of(operands[0].type))


@converts("tt.precise_divf")
def _divide_precisely(conversion: Conversion, op: Operation) -> SSAValue:
    return correctly_rounded(conversion.builder, "div", *(conversion[x] for x in op.operands))


@converts(ops.ClampOp)
def _clamp(conversion: Conversion, op: ops.ClampOp) -> SSAValue:
    apply, suffix = conversion.builder.apply, "num" if op.nan.data == "none" else ""
    return apply(
        f"min{suffix}", apply(f"max{suffix}", conversion[op.source], conversion[op.low]), conversion[op.high]
    )


@converts(ops.InlineAsmOp)
def _inline_assembly(conversion: Conversion, op: ops.InlineAsmOp) -> None:
    first = " ".join(op.text.data.split())[:40]
    raise VerifyException(
        f"is inline assembly ({first!r}), which warploom cannot compile; write it with `tl`'s functions"
    )
