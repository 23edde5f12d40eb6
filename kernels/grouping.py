"""The table of a grouped product's points, made by a small kernel since only the device knows the groups.

All the tiles of a group are equally high, and each column of them is numbered in a row. Neighbouring blocks
then stay in step and ask for the same part of the group's matrix at once, which costs one read of L2.
Among few groups the heights are chosen to fill the last wave, and the highest tiles go first.

The rows before the first offset count as group -1, and those after the last as one group more.
"""

from typing import Any, NamedTuple

from ..frontend import language as wl
from ..frontend.language.launches import processors

FIELDS = range(5)  # A point's group, its first row, the end of its rows, its tile's height, and its column.
AT_ONCE = 128  # Groups that are read, or columns that are written.
FEW_GROUPS = 32  # With more, filling the last wave would cost more time than it saves.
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

    def bounds(self, base: Any, count: int) -> tuple[Any, Any]:
        """Where each of so many groups from `base - 1` on starts and ends."""
        starts, ends = (self.offsets.load(at, count).astype(wl.i64) for at in (base - 1, base))
        places = base + wl.arange(count).astype(wl.i64)
        starts = wl.where(places >= self.total, self.rows, starts)
        return starts, wl.where(places + 1 >= self.total, self.rows, ends)

    def _height(self, choice: Any) -> Any:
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
        tiles = wl.cdiv(lengths, self._height(choice))
        usual, lower = self._height_for(lengths, tiles), self._height_for(lengths, tiles + 1)
        more = (choice < len(self.heights)) & (lower + TILE_COST < tiles * (usual - lower))
        return tiles + more, wl.where(more, lower, usual)


def _quickest_choice(groups: _Groups, lengths: Any, most: Any, wave: Any) -> Any:
    """Among those with at most `most` tiles, as the last has. A `wave` of them keeps the card busy."""
    tiles, heights = groups.cut(lengths[None, :], wl.arange(CHOICES)[:, None])
    count, work = wl.sum(tiles, axis=1), wl.sum(tiles.astype(wl.f32) * (heights + TILE_COST), axis=1)
    idle = wl.ceil(count / wave) * wave / wl.maximum(count, 1) - 1
    return wl.argmin(wl.where(count <= most, work * (1 + IDLE_COST * idle), float("inf")))


def _in_falling_order(groups: _Groups, lengths: Any, choice: Any, number: Any) -> Any:
    """The tile with this number if the highest go first, as its number in the order of the groups."""
    (tiles, heights), places = groups.cut(lengths, choice), wl.arange(FEW_GROUPS)
    earlier = places[None, :] < places[:, None]
    sooner = wl.where(heights[None, :] == heights[:, None], earlier, heights[None, :] > heights[:, None])
    start, unsorted = (wl.sum(wl.where(x, tiles[None, :], 0), axis=1) for x in (sooner, earlier))
    return number + wl.sum(wl.where((start <= number) & (number < start + tiles), unsorted - start, 0))


def _find_tile(groups: _Groups, choice: Any, number: Any) -> tuple[Any, ...]:
    """A tile's group; that group's first row, rows, tiles and height; and the tile's rank. 0 for a spare."""
    group = first = length = size = height = rank = faults = wl.i32(0)
    for base in range(0, groups.total, AT_ONCE):
        starts, ends = groups.bounds(base, AT_ONCE)
        lengths = (ends - starts).astype(wl.i32)
        faults += wl.sum(starts > ends)
        tiles, heights = groups.cut(lengths, choice)
        within = number - (wl.cumsum(tiles) - tiles)
        own = (within >= 0) & (within < tiles)
        group += wl.sum(wl.where(own, wl.i32(base) - 1 + wl.arange(AT_ONCE), 0))
        first += wl.sum(wl.where(own, starts.astype(wl.i32), 0))
        length += wl.sum(wl.where(own, lengths, 0))
        size += wl.sum(wl.where(own, tiles, 0))
        height += wl.sum(wl.where(own, heights, 0))
        rank += wl.sum(wl.where(own, within, 0))
        number -= wl.sum(tiles)
    assert faults == 0, "`offsets` must never decrease, and must lie from 0 to the rows of `a`"
    return tuple(0 if faults else x for x in (group, first, length, size, height, rank))  # A GPU carries on.


def list_points(
    offsets: Any, rows: Any, across: Any, heights: tuple[int, ...], blocks: int | None = None
) -> Any:
    """The `FIELDS` of each point, for `across` columns of tiles. Spare points come last, with no height."""
    groups, busy = _Groups(offsets, rows, heights), min(processors(), blocks) if blocks else processors()
    most = rows // heights[0] + groups.total + busy // max(across, 1)
    table = wl.empty((most * across, len(FIELDS)), wl.i32)
    for number in wl.grid(most):
        choice, place = wl.i32(CHOICES - 1), wl.i32(number)
        if groups.total <= FEW_GROUPS:
            starts, ends = groups.bounds(0, FEW_GROUPS)
            lengths = (ends - starts).astype(wl.i32)
            choice = _quickest_choice(groups, lengths, most, busy / max(across, 1))
            place = _in_falling_order(groups, lengths, choice, place)
        group, first, length, size, height, rank = _find_tile(groups, choice, place)
        share, longer = divmod(length, max(size, 1))
        top, end = (first + x * share + min(x, longer) for x in (rank, rank + 1))
        band = max(wl.cdiv(size, max(wl.cdiv(size, BAND), 1)), 1)
        down = rank % band
        band = max(min(band, size - rank + down), 1)  # The last may be lower.
        for base in range(0, across, AT_ONCE):
            columns = base + wl.arange(AT_ONCE)
            points = (number - down) * across + columns * band + down
            for field, value in zip(FIELDS, (group, top, end, height, columns)):
                table.scatter((points, field), value, mask=columns < across)
    return table
