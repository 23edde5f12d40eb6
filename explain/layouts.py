"""Draws tile layouts: which thread holds each element, or which bank."""

from collections.abc import Iterator
from heapq import nlargest
from itertools import islice, product
from math import prod
from xml.etree.ElementTree import Element

from ..dialects import host, tile
from ..hardware.architectures import VECTOR_BYTES
from ..hardware.latencies import BANK_BYTES, BANKS
from ..hardware.layout import offsets
from ..hardware.shared_layout import byte_offset, swizzle
from .markup import PALETTE, box, element, label, prose, svg

MAX_PICTURES = 4  # Of each kind.
ROWS, COLUMNS, CELL = 20, 32, 14  # The size of the corner that is drawn, and of a cell in pixels.
CHUNKS = BANKS * BANK_BYTES // VECTOR_BYTES


def pictures(launch: host.LaunchOp) -> Iterator[Element]:
    types = dict.fromkeys(type for op in launch.walk() for type in op.result_types)
    held = {type.layout: type for type in types if isinstance(type, tile.RegType) and type.layout}
    yield from map(_registers, nlargest(MAX_PICTURES, held.values(), lambda type: prod(type.shape)))
    buffers = (op for op in launch.walk() if isinstance(op, tile.AllocOp))
    named = {tile.SharedType.of(op.result): op.label.data for op in buffers}
    yield from islice((_shared(type, name) for type, name in named.items() if type.rank == 2), MAX_PICTURES)


def _figure(cells: dict[tuple[int, int], tuple[int, int]], width: int, caption: str) -> Element:
    """Draw a grid of cells, each given as (index of its colour, number to show)."""
    shapes = []
    for (row, column), (colour, number) in cells.items():
        x, y = column * width, row * CELL
        shapes.append(box(x, y, width - 1, CELL - 1, PALETTE[colour % len(PALETTE)] + "88"))
        shapes.append(label(x + width // 2, y + 10, str(number), "middle", font_size=8))
    rows, columns = (1 + max(axis) for axis in zip(*cells))
    picture = svg(columns * width, rows * CELL, caption, *shapes)
    return element(
        "figure",
        picture,
        element("figcaption", *prose(caption)),
        style=f"width: {max(columns * width, 240)}px",
    )


def _registers(type: tile.RegType) -> Element:
    assert type.layout is not None
    shape, layout = type.shape, type.layout
    corner = [*[1] * len(shape), ROWS, COLUMNS][-len(shape) :]
    parts = (
        [
            (n, point)
            for n, point in enumerate(offsets(digits, len(shape)))
            if all(map(int.__lt__, point, corner))
        ]
        for digits in reversed(layout.dimensions)
    )
    cells: dict[tuple[int, int], tuple[int, int]] = {}
    for (warp, first), (lane, second), (_, third) in product(*parts):
        point = [*map(sum, zip(first, second, third))]
        if all(x < min(bounds) for x, *bounds in zip(point, corner, shape)):
            cells.setdefault((point[-2] if len(point) > 1 else 0, point[-1]), (warp, lane))
    extents = "x".join(map(str, shape))
    return _figure(cells, CELL, f"{extents} {type.element} in registers: lanes, coloured by warp. {layout}")


def _shared(type: tile.SharedType, name: str) -> Element:
    size, minor, swizzle_atom = tile.dtype_of(type).bytes, type.minor, type.swizzle_atom
    cells = {}
    for row in range(min(type.shape[1 - minor], ROWS)):
        for chunk, column in enumerate(range(0, type.shape[minor], VECTOR_BYTES // size)[:CHUNKS]):
            offset = byte_offset((row, column) if minor else (column, row), type.shape, size, swizzle_atom)
            bank = swizzle(offset, swizzle_atom.width if swizzle_atom else 0) // BANK_BYTES % BANKS
            cells[row, chunk] = (bank * CHUNKS // BANKS, bank)
    how = f"swizzled by {swizzle_atom.width} bytes" if swizzle_atom else "plain"
    extents = "x".join(map(str, type.shape))
    return _figure(
        cells, 2 * CELL, f"`{name}`, {extents} {type.element}, {how}: the first bank of each 16-byte chunk"
    )
