"""The charts of a kernel: its roofline, its limits, its shared memory and its timeline."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from math import ceil, floor, log10
from typing import Any
from xml.etree.ElementTree import Element

from ..hardware.latencies import CLOCK
from .markup import ALARM, PALETTE, box, element, label, quantity, svg
from .timeline import LOADS, STORES, TENSOR_CORES, Timeline, TimeSpan

GRID, INK, IDLE = "#e6e9ef", "#5a6475", "#f1f3f6"
WIDTH, MARGIN, ROW = 1000, 130, 22
CHARACTER_WIDTH = 6.5
TICKS = 5
_ENGINE_COLOURS = {TENSOR_CORES: PALETTE[2], LOADS: PALETTE[1], STORES: PALETTE[3]}
WAITING = "#f3c1c3"


def _line(points: Sequence[tuple[float, float]], colour: str, width: float = 1) -> Element:
    spelled = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return element("polyline", points=spelled, fill="none", stroke=colour, stroke_width=width)


def roofline(intensity: float, rate: float, peak: float, bandwidth: float) -> Element:
    """Draw a roofline chart, with both axes logarithmic."""
    ridge, (left, right, top, bottom) = peak / bandwidth, (56, 430, 24, 200)
    xs = range(floor(log10(min(intensity, ridge) / 3)), ceil(log10(max(intensity, ridge) * 3)) + 1)
    ys = range(floor(log10(min(rate, bandwidth * 10.0 ** xs[0]))), ceil(log10(max(peak, rate) * 1.2)) + 1)

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = (log10(x) - xs[0]) / (len(xs) - 1), (log10(y) - ys[0]) / (len(ys) - 1)
        return left + across * (right - left), bottom - up * (bottom - top)

    shapes = [
        label(0, 12, "FLOP/s", fill=INK),
        label((left + right) / 2, 232, "FLOP per byte", "middle", fill=INK),
    ]
    for x in (10.0**power for power in xs):
        place = at(x, 1)[0]
        shapes += [
            _line([(place, top), (place, bottom)], GRID),
            label(place, bottom + 15, f"{x:g}", "middle"),
        ]
    for y in (10.0**power for power in ys):
        place = at(1, y)[1]
        shapes += [
            _line([(left, place), (right, place)], GRID),
            label(left - 6, place + 4, quantity(y, ""), "end"),
        ]
    roof = [at(x, min(peak, x * bandwidth)) for x in (10.0 ** xs[0], ridge, 10.0 ** xs[-1])]
    x, y = at(intensity, rate)
    roofs = f"{quantity(peak, 'FLOP/s')}, {quantity(bandwidth, 'B/s')}"
    return svg(
        460, 240, "roofline", *shapes, _line(roof, PALETTE[0], 2),
        label(right, roof[-1][1] - 7, roofs, "end", fill=PALETTE[0]),
        element("circle", cx=x, cy=y, r=5, fill=ALARM),
        label(x, y + 18, quantity(rate, "FLOP/s"), "middle", fill=ALARM),
    )  # fmt: skip


def limits(times: dict[str, float], bound: str) -> Element:
    shapes, longest = [], max(times.values()) or 1
    for row, (name, seconds) in enumerate(times.items()):
        y, width = row * ROW, 220 * seconds / longest
        shapes += [
            label(96, y + 13, name, "end"),
            box(104, y + 2, width, ROW - 6, ALARM if name == bound else PALETTE[0]),
            label(110 + width, y + 13, quantity(seconds, "s")),
        ]
    return svg(390, ROW * len(times), "the time that each resource needs", *shapes)


def shared_map(buffers: Sequence[dict[str, Any]], capacity: int) -> Element:
    """Draw shared memory with one row per buffer, since buffers with disjoint lifetimes share addresses."""
    scale, shapes = (WIDTH - MARGIN - 220) / capacity, []
    for row, (buffer, colour) in enumerate(zip(buffers, cycle(PALETTE))):
        y, start, size = row * ROW, buffer["offset"], buffer["bytes"]
        shapes += [
            label(MARGIN - 8, y + 13, buffer["name"][: int(MARGIN / CHARACTER_WIDTH)], "end"),
            box(MARGIN, y + 2, capacity * scale, ROW - 6, IDLE),
            box(MARGIN + start * scale, y + 2, max(size * scale, 2), ROW - 6, colour, buffer["name"]),
            label(WIDTH - 210, y + 13, f"{size:,} bytes at {start:,}"),
        ]
    return svg(WIDTH, ROW * len(buffers), "the map of shared memory", *shapes)


def _merged(spans: Sequence[TimeSpan], end: float, gap: float) -> Iterator[TimeSpan]:
    """Yield the spans before `end`, merging those of the same kind that are at most `gap` apart."""
    runs: dict[str | None, TimeSpan] = {}
    for span in spans:
        if span.start < end and span.end - span.start > (gap if span.waiting_for else 0):
            run, span = runs.get(span.waiting_for), span._replace(end=min(span.end, end))
            if run and span.start - run.end > gap:
                yield run
            elif run:
                span = run._replace(end=span.end)
            runs[span.waiting_for] = span
    yield from runs.values()


def timeline(whole: Timeline, cycles: float) -> Element:
    """Draw the first `cycles` cycles of a timeline."""
    scale, shapes, bottom = (WIDTH - MARGIN - 30) / cycles, [], ROW * len(whole.tracks)
    for row, (name, spans) in enumerate(whole.tracks.items()):
        y = row * ROW + 2
        shapes += [label(MARGIN - 8, y + 12, name, "end"), box(MARGIN, y, cycles * scale, ROW - 5, IDLE)]
        for start, end, location, reason in sorted(
            _merged(spans, cycles, 0.5 / scale), key=lambda x: not x.waiting_for
        ):
            colour = WAITING if reason else _ENGINE_COLOURS.get(name, PALETTE[0])
            tip = f"{f'waits for {reason}' if reason else 'busy'} at {location}"
            shapes.append(box(MARGIN + start * scale, y, (end - start) * scale, ROW - 5, colour, tip))
    for tick in (cycles * n / TICKS for n in range(TICKS + 1)):
        shapes.append(
            label(MARGIN + tick * scale, bottom + 13, quantity(tick / CLOCK, "s"), "middle", fill=INK)
        )
    return svg(WIDTH, bottom + 18, "the timeline of one block", *shapes)
