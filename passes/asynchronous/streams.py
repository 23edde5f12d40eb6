"""Which of a loop's fetches read their memory only once, so that L2 should not keep it.

When one operand of a product has a single tile across, each tile of the other has a single reader. Such a
stream would otherwise push out of L2 the operand that every block wants. A wrong guess only costs speed.
"""

from xdsl.dialects import scf

from ...dialects import tile
from ...hardware import wgmma
from ..analysis.flow import dependencies
from ..marks import INDEPENDENT


def _is_one_tile_across(fetch: tile.FetchOp, loop: scf.ForOp) -> bool:
    """Along the axes that the loop does not step through. Few rows are only worth a tile if they are all."""
    counter, shape = loop.body.block.args[0], tile.ViewType.of(fetch.view).shape
    across = [
        extent < wgmma.ROWS if (whole := shape[axis]) is None else whole <= extent
        for axis, extent in zip(fetch.axes.data, fetch.extents)
        if counter not in dependencies([fetch.at[axis]])
    ]
    return 0 < len(across) < len(fetch.extents) and all(across)


def is_streamed(fetch: tile.FetchOp) -> bool:
    """Whether no other block is likely to ask for its tiles."""
    loop = fetch.parent_op()
    if not isinstance(loop, scf.ForOp) or INDEPENDENT in loop.attributes:
        return False
    thin = [op for op in loop.body.ops if isinstance(op, tile.FetchOp) and _is_one_tile_across(op, loop)]
    return bool(thin) and fetch not in thin
