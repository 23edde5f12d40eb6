"""The table of a grouped product's points, made by a small kernel since only the device knows the groups.

All the tiles of a group are equally high, and each column of them is numbered in a row. Neighbouring blocks
then stay in step and ask for the same part of the group's matrix at once, which costs one read of L2.
The heights are chosen to fill the last wave, and the groups with the highest tiles go first.

The rows before the first offset count as group -1, and those after the last as one group more.
"""

from typing import Any, NamedTuple

from ..frontend import language as wl
from ..frontend.language.launches import processors

GROUP, FIRST, END, HEIGHT, COLUMN = FIELDS = range(5)
AT_ONCE = 32  # Groups that are read, or columns that are written.
CHOICES = 16  # More than there may be heights.
BAND = 16  # The most tiles that are walked together down a column, so that L2 can hold their rows.
TILE_COST = 25  # What a tile takes beyond its products, in rows.
IDLE_COST = 0.8  # Of an idle multiprocessor, against a busy one. The others run at a higher clock meanwhile.


class _Groups(NamedTuple):
    offsets: Any
    rows: Any
    heights: tuple[int, ...]
    """Those that a tile can have, from the highest."""

    @property
    def total(self) -> Any:
        return self.offsets.shape[0] + 1

    def bounds(self, base: Any) -> tuple[Any, Any]:
        """Where each of the groups from `base - 1` on starts and ends."""
        starts, ends = (self.offsets.load(at, AT_ONCE).astype(wl.i64) for at in (base - 1, base))
        places = base + wl.arange(AT_ONCE).astype(wl.i64)
        starts = wl.where(places >= self.total, self.rows, starts)
        return starts, wl.where(places + 1 >= self.total, self.rows, ends)

    def lengths(self, base: Any) -> Any:
        starts, ends = self.bounds(base)
        return (ends - starts).astype(wl.i32)

    def height(self, choice: Any) -> Any:
        """The one with this index; past the last, the highest again."""
        height = self.heights[0] + 0 * choice
        for index, lower in enumerate(self.heights[1:], 1):
            height = wl.where(choice == index, lower, height)
        return height

    def _height_for(self, lengths: Any, tiles: Any) -> Any:
        rows = wl.cdiv(lengths, wl.maximum(tiles, 1))
        height = self.heights[0] + 0 * rows
        for lower in self.heights[1:]:
            height = wl.where(rows <= lower, lower, height)
        return height

    def cut(self, lengths: Any, choice: Any) -> tuple[Any, Any]:
        """How many tiles each group gets, and their height, which is at most the chosen one.

        A group gets a tile more than it needs if they then fit it much better, but for the last choices.
        """
        tiles = wl.cdiv(lengths, self.height(choice))
        usual, lower = self._height_for(lengths, tiles), self._height_for(lengths, tiles + 1)
        more = (choice < len(self.heights)) & (lower + TILE_COST < tiles * (usual - lower))
        return tiles + more, wl.where(more, lower, usual)


def _quickest_choice(groups: _Groups, most: Any, wave: Any) -> Any:
    """Among those with at most `most` tiles, as the last has. A `wave` of them keeps the card busy."""
    choices, count, work = wl.arange(CHOICES), wl.zeros(CHOICES, wl.i32), wl.zeros(CHOICES, wl.f32)
    for base in range(0, groups.total, AT_ONCE):
        tiles, heights = groups.cut(groups.lengths(base)[None, :], choices[:, None])
        count += wl.sum(tiles, axis=1)
        work += wl.sum(tiles.astype(wl.f32) * (heights + TILE_COST), axis=1)
    idle = wl.ceil(count / wave) * wave / wl.maximum(count, 1) - 1
    return wl.argmin(wl.where(count <= most, work * (1 + IDLE_COST * idle), float("inf")))


def _height_of_tile(groups: _Groups, choice: Any, number: Any) -> tuple[Any, Any]:
    """Its height, or 0 for a spare; and its number among the tiles of that height."""
    choices, counts = wl.arange(CHOICES), wl.zeros(CHOICES, wl.i32)
    heights = wl.where(choices < len(groups.heights), groups.height(choices), 0)
    for base in range(0, groups.total, AT_ONCE):
        tiles, own = groups.cut(groups.lengths(base), choice)
        counts += wl.sum(wl.where(own[None, :] == heights[:, None], tiles[None, :], 0), axis=1)
    later = wl.cumsum(counts) > number
    return wl.max(wl.where(later, heights, 0)), number - wl.sum(wl.where(later, 0, counts))


def _find_tile(groups: _Groups, choice: Any, height: Any, number: Any) -> tuple[Any, ...]:
    """A tile's group, that group's first row, rows and tiles, and its rank among those. All 0 for a spare."""
    group = first = length = size = rank = faults = wl.i32(0)
    for base in range(0, groups.total, AT_ONCE):
        (starts, ends), lengths = groups.bounds(base), groups.lengths(base)
        faults += wl.sum(starts > ends)
        tiles, heights = groups.cut(lengths, choice)
        tiles = wl.where(heights == height, tiles, 0)
        within = number - (wl.cumsum(tiles) - tiles)
        own = (within >= 0) & (within < tiles)
        group += wl.sum(wl.where(own, wl.i32(base) - 1 + wl.arange(AT_ONCE), 0))
        first += wl.sum(wl.where(own, starts.astype(wl.i32), 0))
        length += wl.sum(wl.where(own, lengths, 0))
        size += wl.sum(wl.where(own, tiles, 0))
        rank += wl.sum(wl.where(own, within, 0))
        number -= wl.sum(tiles)
    assert faults == 0, "`offsets` must never decrease, and must lie from 0 to the rows of `a`"
    return tuple(0 if faults else x for x in (group, first, length, size, rank))  # A GPU carries on.


def list_points(
    offsets: Any, rows: Any, across: Any, heights: tuple[int, ...], blocks: int | None = None
) -> Any:
    """The `FIELDS` of each point, for `across` columns of tiles. Spare points come last, with no height."""
    groups, busy = _Groups(offsets, rows, heights), min(processors(), blocks) if blocks else processors()
    most = rows // heights[0] + groups.total + busy // max(across, 1)
    table = wl.empty((most * across, len(FIELDS)), wl.i32)
    for number in wl.grid(most):
        choice = _quickest_choice(groups, most, busy / max(across, 1))
        height, place = _height_of_tile(groups, choice, wl.i32(number))
        group, first, length, size, rank = _find_tile(groups, choice, height, place)
        share, longer = divmod(length, max(size, 1))
        top, end = (first + x * share + min(x, longer) for x in (rank, rank + 1))
        band = max(wl.cdiv(size, max(wl.cdiv(size, BAND), 1)), 1)
        down = rank % band
        band = max(min(band, size - rank + down), 1)  # The last may be lower.
        for base in range(0, across, AT_ONCE):
            columns = base + wl.arange(AT_ONCE)
            points = (number - down) * across + columns * band + down
            for field, value in zip(FIELDS, (group, top, end, height if size else 0, columns)):
                table.scatter((points, field), value, mask=columns < across)
    return table
