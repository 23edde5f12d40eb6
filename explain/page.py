"""Builds the HTML page of a report: a section for each kernel, and then the listings."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any
from xml.etree.ElementTree import Element

from ..hardware.latencies import CLOCK, MAX_RESIDENT_WARPS
from . import charts, layouts
from .kernels import WASTE, KernelReport
from .listings import Sources, listings, place_of
from .markup import Child, bullets, element, prose, quantity, table
from .subject import ReportSubject

CLOSE_UP_CYCLES = 12e-6 * CLOCK
SHOWN_STALLS = 6
QUOTED_COLUMNS = 48

Row = dict[str, Any]


def page(subject: ReportSubject, kernels: Sequence[KernelReport], data: Row, totals: str) -> list[Element]:
    sources, rows = Sources(), data["kernels"]
    notes = [f"arguments: {', '.join(data['arguments']) or 'none'}", *data["notes"], "nothing ran on a GPU"]
    parts = [element("p", element("strong", totals)), element("p", "; ".join(notes), class_="aside")]
    parts += [element("p", remark, class_="alarm") for remark in data["remarks"]]
    if len(rows) > 1:
        cells = ([x["name"], str(x["launches"]), quantity(x["seconds"], "s"), x["bound"]] for x in rows)
        parts.append(table(["kernel", "launches", "each", "bound by"], cells))
    for kernel, row in zip(kernels, rows):
        parts += [element("h2", row["name"]), *_speed(row, subject), *_choices(row, sources)]
        parts += [*_resources(row, subject), *_accesses(row, sources), *_timeline(kernel, row, sources)]
        if kernel.launch and (pictures := [*layouts.pictures(kernel.launch)]):
            parts += [element("h3", "Layouts (the top left corner of each tile)"), _beside(*pictures)]
    texts = [*dict.fromkeys(kernel.prediction.text for kernel in kernels)]
    return [*parts, element("h2", "Source, IR and PTX"), listings(subject, texts, sources)]


def _beside(*parts: Child) -> Element:
    return element("div", *parts, class_="beside")


def _figure(picture: Element, caption: str) -> Element:
    return element("figure", picture, element("figcaption", caption))


def _quoted(location: str | None, sources: Sources) -> Element:
    if not (place := place_of(location)):
        return element("code")
    line = sources.line(place).strip()
    shown = line if len(line) <= QUOTED_COLUMNS else f"{line[: QUOTED_COLUMNS - 1]}\N{HORIZONTAL ELLIPSIS}"
    return element("code", f"{PurePath(place[0]).name}:{place[1]}  {shown}", title=str(location))


def _speed(row: Row, subject: ReportSubject) -> Iterator[Element]:
    verdict = element("strong", f"{quantity(row['seconds'], 's')}, bound by {row['bound']}")
    yield element("p", verdict, f": {row['advice']}.")
    if row["remarks"]:
        yield bullets(element("span", *prose(remark), class_="alarm") for remark in row["remarks"])
    totals_table = [
        ["operations", quantity(row["flops"], "FLOP")],
        ["on tensor cores", quantity(row["tensor_flops"], "FLOP")],
        ["memory", quantity(row["bytes"], "B")],
        ["L2", quantity(row["l2_bytes"], "B")],
        ["intensity", f"{row['intensity'] or 0:,.4g} FLOP/B"],
    ]
    roofline = None
    if row["intensity"]:
        rate, bandwidth = row["flops"] / row["seconds"], subject.card.rates.memory
        roofline = charts.roofline(row["intensity"], rate, row["peak_flops_per_second"], bandwidth)
    alone = _figure(
        charts.limits(row["limits"], row["bound"]),
        ("The time that each resource would need alone. Latency comes from the timeline."),
    )
    yield _beside(table([], totals_table), roofline, alone)


def _choices(row: Row, sources: Sources) -> Iterator[Element]:
    if row["fused"]:
        yield element("h3", "What was fused")
        yield table([], ([x["op"], _quoted(x["location"], sources)] for x in row["fused"]))
    if row["candidates"]:
        ranked = (
            [
                x["schedule"] + " (in use)" * x["chosen"],
                quantity(x["seconds"], "s"),
                quantity(x["margin_seconds"], "s") if x["margin_seconds"] else None,
            ]
            for x in row["candidates"]
        )
        yield element("h3", "What the graph's scheduler compared")
        yield table(["schedule", "its estimate on an H100", "margin needed to win"], ranked)
    if row["schedule"]:
        cells = (
            [x["tile"] + " (in use)" * x["chosen"], str(x["split"]), quantity(x["seconds"], "s"), x["limit"]]
            for x in row["tiles"]
        )
        tile_estimates = (
            table(["tile", "split", "the scheduler's estimate", "limit"], cells) if row["tiles"] else None
        )
        yield element("h3", "The schedule")
        yield _beside(bullets(element("span", *prose(x)) for x in row["schedule"]), tile_estimates)


def _resources(row: Row, subject: ReportSubject) -> Iterator[Element]:
    resident = f"{row['resident_blocks']}, limited by {row['occupancy_limit']}"
    cells = {
        "blocks": f"{row['blocks']:,}",
        "threads": str(row["threads"]),
        "registers": str(row["registers"] or "unknown without ptxas"),
        "shared memory": f"{row['shared_bytes']:,} of {subject.target.shared_bytes:,} bytes",
        "blocks per SM": resident,
        "occupancy": f"{row['resident_warps']} of {MAX_RESIDENT_WARPS} warps",
        "waves": f"{row['waves']:,.2f}",
    }
    yield element("h3", "Resources")
    yield table([*cells], [[*cells.values()]])
    if row["shared"]:
        yield charts.shared_map(row["shared"], max(row["shared_bytes"], 1))


def _accesses(row: Row, sources: Sources) -> Iterator[Element]:
    def cost(access: Row, name: str, good: str, bad: str) -> Child:
        actual, ideal = access[name], access[f"ideal_{name}"]
        if not actual:
            return None
        verdict = good if actual == ideal else bad.format(share=ideal / actual, ways=actual / ideal)
        text = f"{actual / access['requests']:.4g}: {verdict}"
        return element("span", text, class_="alarm" if actual > WASTE * ideal else "")

    cells = (
        [
            _quoted(x["location"], sources),
            element(
                "code",
                x["instruction"].partition(".mbarrier")[0],
                " (if indices are 0)" * x["depends_on_data"],
            ),
            quantity(x["requests"], ""),
            cost(x, "sectors", "coalesced", "{share:.0%} used"),
            cost(x, "wavefronts", "no conflicts", "{ways:.3g}-way conflicts"),
        ]
        for x in row["accesses"]
    )
    yield element("h3", "Memory accesses")
    yield table(
        ["source", "instruction", "requests", "sectors per request", "shared wavefronts per request"], cells
    )


def _timeline(kernel: KernelReport, row: Row, sources: Sources) -> Iterator[Element]:
    timeline = kernel.prediction.timeline
    if not timeline.cycles:
        return
    yield element("h3", "Timeline of block 0, alone on its SM")
    caption = (
        f"{timeline.share:.0%} of the block's work. Blue is busy and pink is waiting. Hover over a bar for "
        "its source line."
    )
    yield _figure(charts.timeline(timeline, timeline.cycles), caption)
    if timeline.cycles > 2 * CLOSE_UP_CYCLES:
        yield _figure(charts.timeline(timeline, CLOSE_UP_CYCLES), "The start of the timeline, enlarged.")
    cells = (
        [x["track"], x["waiting_for"], f"{x['share']:.0%}", _quoted(x["location"], sources)]
        for x in row["stalls"][:SHOWN_STALLS]
    )
    if row["stalls"]:
        yield table(["warp", "waits for", "share of the time", "source"], cells)
