"""Rules for `tt.dot`, with its precisions and batches, and for `tt.dot_scaled`."""

from xdsl.dialects.builtin import Float8E4M3FNType, Float8E5M2Type, IntegerAttr, bf16, f16, f32, f64, i8, i32
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.definition import require
from ...dialects.triton import ops
from ...dialects.triton.types import element_of, shape_of
from .conversion import Conversion, bitcast, converts

TF32_BITS = -(1 << 13)  # The bits of an f32 that a tf32 keeps.


def _in_three_tf32(builder: Builder, left: SSAValue, right: SSAValue, total: SSAValue | None) -> SSAValue:
    """Multiply f32 to about 21 bits on the tensor cores, as the sum of each operand's tf32 and its rest."""

    def parts(x: SSAValue) -> tuple[SSAValue, SSAValue]:
        high = bitcast(builder, builder.apply("and", bitcast(builder, x, i32), TF32_BITS), f32)
        return x, builder.sub(x, high)

    def matmul(x: SSAValue, y: SSAValue, plus: SSAValue | None) -> SSAValue:
        return builder.value(tile.MatmulOp(x, y, f32, plus, tf32=True))

    (left, left_rest), (right, right_rest) = parts(left), parts(right)
    rest = matmul(left_rest, right, matmul(left, right_rest, None))
    rest = builder.apply("select", builder.apply("eq", rest, rest), rest, 0)  # An infinity's rest is NaN.
    return matmul(left, right, builder.add(rest, total) if total else rest)


def _batched(
    conversion: Conversion, op: ops.DotOp | ops.DotScaledOp, left: SSAValue, right: SSAValue, precision: str
) -> SSAValue:
    builder, element, (*batch, m, n) = (
        conversion.builder,
        element_of(op.result.type),
        shape_of(op.result.type),
    )
    wide = element if element in (f64, i32) else f32
    total = (
        None
        if constant_of(conversion[op.accumulator]) == 0
        else builder.convert(conversion.tile(op.accumulator), wide)
    )
    on_f32 = tile.element_of(left.type) == f32

    def matmul(left: SSAValue, right: SSAValue, total: SSAValue | None) -> SSAValue:
        if on_f32 and precision in ("tf32x3", "bf16x3"):
            return _in_three_tf32(builder, left, right, total)
        return builder.value(tile.MatmulOp(left, right, wide, total, tf32=on_f32 and precision == "tf32"))

    def matrix(x: SSAValue, number: int) -> SSAValue:
        shape = tile.shape_of(x.type)[1:]
        return builder.reshape(builder.value(tile.SliceOp(x, (number, 0, 0), (1, *shape))), shape)

    if not batch:
        return builder.convert(matmul(left, right, total), element)
    require(len(batch) == 1, "takes at most one batch axis; reshape its operands")
    results = [matmul(matrix(left, i), matrix(right, i), total and matrix(total, i)) for i in range(batch[0])]
    return builder.convert(
        builder.value(tile.ConcatOp([builder.reshape(x, (1, m, n)) for x in results], 0)), element
    )


@converts(ops.DotOp)
def _dot(conversion: Conversion, op: ops.DotOp) -> SSAValue:
    precision = op.precision.data if op.precision else "ieee"
    return _batched(conversion, op, conversion.tile(op.left), conversion.tile(op.right), precision)


def _interleaved(builder: Builder, parts: list[SSAValue], axis: int) -> SSAValue:
    """The tile in which each element along `axis` is followed by the same element of the later parts."""
    shape = tile.shape_of(parts[0].type)
    apart = [builder.reshape(x, (*shape[: axis + 1], 1, *shape[axis + 1 :])) for x in parts]
    joined = builder.value(tile.ConcatOp(apart, axis + 1))
    return builder.reshape(
        joined, [extent * len(parts) if a == axis else extent for a, extent in enumerate(shape)]
    )


def _from_fp4(builder: Builder, codes: SSAValue) -> SSAValue:
    """Decode e2m1 from the low four bits. In an f32's place, those bits are its value times 2^-126."""
    apply, codes = builder.apply, builder.convert(codes, i32)
    bits = apply("or", apply("shl", apply("and", codes, 8), 28), apply("shl", apply("and", codes, 7), 22))
    return builder.mul(bitcast(builder, bits, f32), 2.0**126)


def _decoded(
    conversion: Conversion, operand: SSAValue, format: str, scales: SSAValue | None, axis: int
) -> SSAValue:
    """An operand of `tt.dot_scaled` in f32, with its scales applied. `axis` is its K."""
    builder, value = conversion.builder, conversion.tile(operand)
    if format == "e2m1":
        value = _interleaved(
            builder, [_from_fp4(builder, x) for x in (value, builder.apply("shr", value, 4))], axis
        )
    elif tile.element_of(value.type) == i8:
        require(format in ("e4m3", "e5m2"), f"has no format `{format}`")
        value = bitcast(builder, value, Float8E4M3FNType() if format == "e4m3" else Float8E5M2Type())
    value = builder.convert(value, f32)
    if scales is None:
        return value
    factors = conversion.tile(scales)
    if tile.element_of(factors.type) == i8:  # e8m0 is an f32's exponent, where 0 means 2^-127 and 255 NaN.
        codes = builder.apply("and", builder.convert(factors, i32), 255)
        special = builder.apply("eq", builder.apply("rem", codes, 255), 0)
        bits = builder.apply(
            "or", builder.apply("shl", codes, 23), builder.apply("shl", builder.convert(special, i32), 22)
        )
        factors = bitcast(builder, bits, f32)
    (rows, groups), depth = tile.shape_of(factors.type), tile.shape_of(value.type)[axis]
    factors = builder.broadcast(
        builder.reshape(builder.convert(factors, f32), (rows, groups, 1)), (rows, groups, depth // groups)
    )
    factors = builder.reshape(factors, (rows, depth))
    return builder.mul(value, factors if axis else builder.value(tile.TransposeOp(factors, (1, 0))))


@converts(ops.DotScaledOp)
def _dot_scaled(conversion: Conversion, op: ops.DotScaledOp) -> SSAValue:
    """Scale the operands and multiply them in 16 bits, as Triton does on a GPU with no scaled MMA."""
    packings = (op.attributes.get(f"{side}_k_pack") for side in ("lhs", "rhs"))
    along_k = not any(isinstance(x, IntegerAttr) and not x.value.data for x in packings)
    require(along_k and len(shape_of(op.result.type)) == 2, "takes two matrices that are packed along K")
    left = _decoded(conversion, op.left, op.left_format.data, op.left_scale, 1)
    right = _decoded(conversion, op.right, op.right_format.data, op.right_scale, 0)
    half = f16 if "fp16" in (op.left_format.data, op.right_format.data) else bf16
    left, right = (conversion.builder.convert(x, half) for x in (left, right))
    return _batched(conversion, op, left, right, "ieee")
