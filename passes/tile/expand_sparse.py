"""Decompress a sparse tile with comparisons and selects, where no sparse MMA can take it compressed."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32, i32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import mma, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...hardware import wgmma
from ...hardware.sparsity import GROUP, KEPT, ORDER_FIX, ORDER_RULE, POSITION_BITS, WORD_COLUMNS
from ..analysis.matmuls import on_tensor_cores
from ..rewriting import all_of, erase


def _takes_compressed(user: Operation, op: tile.DecompressOp) -> bool:
    if isinstance(user, mma.WgmmaOp | mma.SyncOp):
        return True
    dtype, k_size = tile.dtype_of(op.result.type), tile.shape_of(op.result.type)[1]
    return (
        isinstance(user, tile.MatmulOp)
        and on_tensor_cores(user)
        and not user.int4
        and (architecture_of(op).multiplies_by_warp or "sparse wgmma" in architecture_of(op).features)
        and op.result not in user.operands[1:]
        and wgmma.is_sparse_k(k_size, dtype.bytes)
    )


def _dense(builder: Builder, op: tile.DecompressOp) -> SSAValue:
    rows, columns = shape = tile.shape_of(op.result.type)

    def repeated(value: SSAValue, times: int) -> SSAValue:
        """Repeat each element of a tile `times` times along its row."""
        single = builder.reshape(value, (rows, columns // times, 1))
        return builder.reshape(builder.broadcast(single, (rows, columns // times, times)), shape)

    column = builder.value(tile.IotaOp(shape, 1))
    words = repeated(builder.convert(op.positions, i32), WORD_COLUMNS)
    group = builder.apply("div", builder.apply("rem", column, WORD_COLUMNS), GROUP)
    pairs = builder.reshape(op.values, (rows, columns // GROUP, KEPT))
    dense = builder.constant(0, op.result.type)
    places, members = list[SSAValue](), list[SSAValue]()
    for kept in range(KEPT):
        fields = builder.apply(
            "shr", words, builder.mul(builder.add(builder.mul(group, KEPT), kept), POSITION_BITS)
        )
        places.append(builder.apply("and", fields, GROUP - 1))
        values = builder.value(tile.SliceOp(pairs, (0, 0, kept), (rows, columns // GROUP, 1)))
        members.append(repeated(values, GROUP))
    empty = builder.apply("and", *(builder.apply("eq", builder.convert(x, f32), 0) for x in members))
    valid = builder.apply("or", builder.apply("lt", *places), empty)
    builder.insert(tile.AssertOp(valid, f"{ORDER_RULE}; {ORDER_FIX}"))
    for place, member in zip(places, members):
        here = builder.apply("eq", place, builder.apply("and", column, GROUP - 1))
        dense = builder.apply("select", here, member, dense)
    return dense


@dataclass(frozen=True)
class ExpandSparse(ModulePass):
    """Keep a `tile.decompress` only directly before a sparse matmul, and expand every other one."""

    name = "tile-expand-sparse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for sparse in all_of(tile.DecompressOp, op):
            dense = None
            for use in list(sparse.result.uses):
                if _takes_compressed(user := use.operation, sparse):
                    before = user if isinstance(user, tile.MatmulOp) else sparse
                    user.operands[use.index] = Builder.before(before).value(sparse.clone())
                else:
                    user.operands[use.index] = dense = dense or _dense(Builder.before(sparse), sparse)
            erase(sparse)
