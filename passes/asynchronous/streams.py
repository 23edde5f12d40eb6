"""Which of a ring's fetches read their memory only once, so that L2 should not keep it.

When one operand of a product has a single tile across, each tile of the other has a single reader. Such a
stream would otherwise push out of L2 the operand that every block wants. A wrong guess only costs speed.
"""

from xdsl.dialects import scf

from ...dialects import tile
from ...hardware import wgmma
from ..analysis.flow import dependencies
from ..marks import INDEPENDENT
from .rings import Fetches


def _is_one_tile_across(fetch: tile.FetchOp, loop: scf.ForOp) -> bool:
    """Along the axes that the loop does not step through. Few rows are only worth a tile if they are all."""
    counter, shape = loop.body.block.args[0], tile.ViewType.of(fetch.view).shape
    across = [
        extent < wgmma.ROWS if (whole := shape[axis]) is None else whole <= extent
        for axis, extent in zip(fetch.axes.data, fetch.extents)
        if counter not in dependencies([fetch.at[axis]])
    ]
    return 0 < len(across) < len(fetch.extents) and all(across)


def streamed(fetches: Fetches) -> Fetches:
    """Those among the fetches of one slot whose tiles no other block is likely to ask for."""
    loop = fetches[0].parent_op() if fetches else None
    if not isinstance(loop, scf.ForOp) or INDEPENDENT in loop.attributes:
        return []
    wide = [fetch for fetch in fetches if not _is_one_tile_across(fetch, loop)]
    return wide if len(wide) < len(fetches) else []
