"""Builds the table of a grouped matmul's work tiles. A small kernel does so, since the group sizes are on the
GPU.

All tiles of a group have the same height, and the tiles of one column get consecutive numbers. Neighbouring
blocks then stay in step and read the same part of the group's matrix at the same time, which costs only one
L2 read. When there are few groups, the heights are chosen to fill the last wave, and the tallest tiles run
first.

Rows before the first offset count as group -1, and rows after the last offset as one extra group.
"""

from typing import Any, NamedTuple

from ..frontend import language as wl
from ..frontend.language.launches import processors

FIELDS = range(5)  # A work tile's group, first row, end row, height and column.
AT_ONCE = 128  # How many groups are read, or columns written, in one step.
FEW_GROUPS = 32  # With more, filling the last wave would cost more time than it saves.
CHOICES = 16  # The number of height choices that are compared. It must exceed the number of heights.
# Grouped rasterisation visits at most this many tiles down a column, so that their rows fit in L2.
RASTER_GROUP = 16
TILE_COST = 25  # The fixed overhead of a tile, measured in rows of matmul work.
# The cost of an idle SM relative to a busy one. It is below 1 since the other SMs then run at a higher clock.
IDLE_COST = 0.8


class _Groups(NamedTuple):
    offsets: Any
    rows: Any
    heights: tuple[int, ...]
    """The heights that a tile may have, tallest first."""

    @property
    def total(self) -> Any:
        return self.offsets.shape[0] + 1

    def bounds(self, base: Any, count: int) -> tuple[Any, Any]:
        """Return the first and end rows of `count` groups, starting at group `base - 1`."""
        starts, ends = (self.offsets.load(at, count).astype(wl.i64) for at in (base - 1, base))
        indices = base + wl.arange(count).astype(wl.i64)
        starts = wl.where(indices >= self.total, self.rows, starts)
        return starts, wl.where(indices + 1 >= self.total, self.rows, ends)

    def _height(self, choice: Any) -> Any:
        """Return `heights[choice]`, or the tallest height if `choice` is out of range."""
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
        """Return each group's number of tiles and their height, which is at most the chosen height.

        A group gets one extra tile if that wastes far fewer rows, unless `choice` is out of range.
        """
        tiles = wl.cdiv(lengths, self._height(choice))
        usual, lower = self._height_for(lengths, tiles), self._height_for(lengths, tiles + 1)
        more = (choice < len(self.heights)) & (lower + TILE_COST < tiles * (usual - lower))
        return tiles + more, wl.where(more, lower, usual)


def _quickest_choice(groups: _Groups, lengths: Any, most: Any, wave: Any) -> Any:
    """Return the fastest height choice that gives at most `most` tiles. The last choice always qualifies.

    `wave` is the number of tiles that keeps the whole GPU busy.
    """
    tiles, heights = groups.cut(lengths[None, :], wl.arange(CHOICES)[:, None])
    count, work = wl.sum(tiles, axis=1), wl.sum(tiles.astype(wl.f32) * (heights + TILE_COST), axis=1)
    idle = wl.ceil(count / wave) * wave / wl.maximum(count, 1) - 1
    return wl.argmin(wl.where(count <= most, work * (1 + IDLE_COST * idle), float("inf")))


def _to_group_order(groups: _Groups, lengths: Any, choice: Any, number: Any) -> Any:
    """Convert a tile's number in tallest-first order to its number in group order."""
    (tiles, heights), indices = groups.cut(lengths, choice), wl.arange(FEW_GROUPS)
    earlier = indices[None, :] < indices[:, None]
    sooner = wl.where(heights[None, :] == heights[:, None], earlier, heights[None, :] > heights[:, None])
    start, unsorted = (wl.sum(wl.where(x, tiles[None, :], 0), axis=1) for x in (sooner, earlier))
    return number + wl.sum(wl.where((start <= number) & (number < start + tiles), unsorted - start, 0))


def _find_tile(groups: _Groups, choice: Any, number: Any) -> tuple[Any, ...]:
    """Locate the tile with this number. Every result is 0 for an unused number.

    The results are its group; that group's first row, row count, tile count and tile height; and the tile's
    index within the group.
    """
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
    # With `trap=False` a GPU keeps running after a failed assertion, so give it harmless values.
    return tuple(0 if faults else x for x in (group, first, length, size, height, rank))


def list_work_tiles(
    offsets: Any, rows: Any, across: Any, heights: tuple[int, ...], blocks: int | None = None
) -> Any:
    """Return a table with the `FIELDS` of each work tile, where the result has `across` columns of tiles.

    Unused entries come last, and have a height of 0.
    """
    groups, busy = _Groups(offsets, rows, heights), min(processors(), blocks) if blocks else processors()
    most = rows // heights[0] + groups.total + busy // max(across, 1)
    table = wl.empty((most * across, len(FIELDS)), wl.i32)
    for number in wl.grid(most):
        choice, place = wl.i32(CHOICES - 1), wl.i32(number)
        if groups.total <= FEW_GROUPS:
            starts, ends = groups.bounds(0, FEW_GROUPS)
            lengths = (ends - starts).astype(wl.i32)
            choice = _quickest_choice(groups, lengths, most, busy / max(across, 1))
            place = _to_group_order(groups, lengths, choice, place)
        group, first, length, size, height, rank = _find_tile(groups, choice, place)
        share, longer = divmod(length, max(size, 1))
        top, end = (first + x * share + min(x, longer) for x in (rank, rank + 1))
        raster_group = max(wl.cdiv(size, max(wl.cdiv(size, RASTER_GROUP), 1)), 1)
        down = rank % raster_group
        raster_group = max(min(raster_group, size - rank + down), 1)  # The last one may be smaller.
        for base in range(0, across, AT_ONCE):
            columns = base + wl.arange(AT_ONCE)
            work_tiles = (number - down) * across + columns * raster_group + down
            for field, value in zip(FIELDS, (group, top, end, height, columns)):
                table.scatter((work_tiles, field), value, mask=columns < across)
    return table
