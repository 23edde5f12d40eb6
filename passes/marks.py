"""The attributes with which one pass tells a later one what it decided. The last to read each removes it."""

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

MANAGED = "managed"
"""On a launch that came from a grid: its synchronisation is the compiler's to insert, not the author's."""
SPLIT = "split"
"""On a launch whose clusters each run one point: the extent of the axis that their blocks will share."""
INDEPENDENT = "independent"
"""On a loop over a grid's points: no iteration touches global memory that another writes."""
TEAMS = "teams"
"""On a launch: its computing role will be doubled, and the two teams take its points in turn."""
CHANNEL = "channel"
"""On a fetch that runs ahead in the loading role: the name of the channel that carries its tile."""
DEPTH = "depth"
"""On such a fetch: the slots of that channel."""
LATE = "late"
"""On a product or a release in a loop: it runs one iteration after the ops before it."""
LINGERS = "lingers"
"""On a product in a loop: it stays in flight into the next iteration, and holds its slots until then."""
TURNS = "turns"
"""On a loop: its warpgroups take turns at issuing products."""
OFFLOADED = "offloaded"
"""On a launch: its products get a role of their own, and their sums a channel in tensor memory."""
PAIRED = "paired"
"""On such a launch: its blocks multiply in pairs. On a fetch: each block holds half of a common tile."""
CLAIMS = "claims"
"""On a persistent launch: its clusters may claim their points one by one, not take them in turn."""
REMARKS = "warploom.remarks"
"""On a launch, for good: the fast paths that it could not take, and why, one to a line."""


def remark(launch: Operation, text: str) -> None:
    earlier = launch.attributes.get(REMARKS)
    lines = earlier.data.split("\n") if isinstance(earlier, StringAttr) else []
    launch.attributes[REMARKS] = StringAttr("\n".join(dict.fromkeys([*lines, text])))
