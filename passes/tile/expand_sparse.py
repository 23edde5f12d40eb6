"""Form, with comparisons and selects, the sparse tiles that the tensor cores cannot take in their parts."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import mma, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...hardware import wgmma
from ...hardware.sparsity import GROUP, KEPT, POSITION_BITS, WORD_COLUMNS
from ..analysis.products import on_tensor_cores
from ..rewriting import all_of, erase


def _takes_parts(user: Operation, op: tile.DecompressOp) -> bool:
    if isinstance(user, mma.WgmmaOp | mma.SyncOp):
        return True
    format, depth = tile.format_of(op.result.type), tile.shape_of(op.result.type)[1]
    return (
        isinstance(user, tile.MatmulOp)
        and on_tensor_cores(user)
        and not user.int4
        and (architecture_of(op).multiplies_by_warp or "sparse wgmma" in architecture_of(op).features)
        and op.result not in user.operands[1:]
        and wgmma.is_sparse_depth(depth, format.bytes)
    )


def _dense(builder: Builder, op: tile.DecompressOp) -> SSAValue:
    rows, columns = shape = tile.shape_of(op.result.type)

    def repeated(value: SSAValue, times: int) -> SSAValue:
        """Each element of a tile, so many times over along its row."""
        single = builder.reshape(value, (rows, columns // times, 1))
        return builder.reshape(builder.broadcast(single, (rows, columns // times, times)), shape)

    column = builder.value(tile.IotaOp(shape, 1))
    words = repeated(builder.convert(op.positions, i32), WORD_COLUMNS)
    group = builder.apply("div", builder.apply("rem", column, WORD_COLUMNS), GROUP)
    pairs = builder.reshape(op.values, (rows, columns // GROUP, KEPT))
    dense = builder.constant(0, op.result.type)
    for kept in range(KEPT):
        fields = builder.apply(
            "shr", words, builder.mul(builder.add(builder.mul(group, KEPT), kept), POSITION_BITS)
        )
        here = builder.apply("eq", *(builder.apply("and", x, GROUP - 1) for x in (fields, column)))
        values = builder.value(tile.SliceOp(pairs, (0, 0, kept), (rows, columns // GROUP, 1)))
        dense = builder.apply("select", here, repeated(values, GROUP), dense)
    return dense


@dataclass(frozen=True)
class ExpandSparse(ModulePass):
    """Leave a `tile.decompress` only right before a sparse product, and spell out any other."""

    name = "tile-expand-sparse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for sparse in all_of(tile.DecompressOp, op):
            dense = None
            for use in list(sparse.result.uses):
                if _takes_parts(user := use.operation, sparse):
                    before = user if isinstance(user, tile.MatmulOp) else sparse
                    user.operands[use.index] = Builder.before(before).value(sparse.clone())
                else:
                    user.operands[use.index] = dense = dense or _dense(Builder.before(sparse), sparse)
            erase(sparse)
