"""Estimates the *floor*, a lower bound on a call's time, and explains a plan that is far above it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..dialects.levels import allows_tf32, entry_of
from ..dialects.registry import context
from ..passes.graph.inline import Inline
from ..passes.graph.scheduling.floor import Work, work_of
from ..passes.graph.to_tile import deep_stack, staged_plan
from ..passes.graph.unnest import Unnest
from .kernels import CallAnalysis
from .markup import quantity
from .subject import ReportSubject
from .traffic import footprint

FAR = 3  # A plan that takes this many times its floor gets a remark.
NOTABLE = 1.5  # A cause is named if it alone takes this many times the floor.


def least_work(subject: ReportSubject, call: CallAnalysis, stated_flops: float) -> Work:
    """Return the call's minimum work. It excludes padding, and what kernels skip, as under a causal mask."""
    done = Work()
    for kernel in call.kernels:
        done.tensor += kernel.launches * kernel.prediction.work["tensor load"]
        done.flops += kernel.launches * kernel.prediction.work["float"]
    if subject.start == "graph":
        work = _of_the_graph(subject)
        return Work(work.bytes, min(work.tensor, done.tensor), min(work.flops, done.flops))
    flops = sum(kernel.launches * kernel.prediction.flops for kernel in call.kernels)
    share = min(stated_flops / flops, 1) if flops else 0
    return Work(_bytes_in_and_out(call), done.tensor * share, done.flops * share)


def _of_the_graph(subject: ReportSubject) -> Work:
    graph = subject.at("graph").clone()
    Inline(subject.name).apply(context(), graph)
    Unnest().apply(context(), graph)
    with deep_stack():
        plan, _ = staged_plan(entry_of(graph))
        return work_of(plan, subject.arguments, subject.target, allows_tf32(subject.at("tile")))


def _bytes_in_and_out(call: CallAnalysis) -> float:
    """Count the bytes read from the arguments and written to the arguments and results, each byte once."""
    moved = defaultdict[tuple[int, bool], float](float)
    for (address, writes), size in call.moved.items():
        for number, (span, _, is_result) in enumerate(call.arrays):
            if address in span and (writes or not is_result):
                moved[number, writes] += size
                break
    return sum(min(size, footprint(call.arrays[number][1])) for (number, _), size in moved.items())


def remarks(data: dict[str, Any], subject: ReportSubject) -> Iterator[str]:
    """Explain a plan that is far above its floor. `data` holds the report's other figures."""
    seconds, floor, rates = data["seconds"], data["floor_seconds"], subject.card.rates
    if not floor or seconds < FAR * floor:
        return
    rows: Sequence[dict[str, Any]] = data["kernels"]
    causes, launches = [], sum(row["launches"] for row in rows)
    if launches * rates.launch > NOTABLE * floor:
        causes.append(f"it makes {launches} launches")
    if data["bytes"] / rates.memory > NOTABLE * floor:
        causes.append(
            f"it moves {quantity(data['bytes'], 'B')} where {quantity(data['floor_bytes'], 'B')} is needed"
        )
    longest = max(rows, key=lambda row: row["seconds"] * row["launches"])
    share = longest["seconds"] * longest["launches"] / seconds
    causes.append(f"{share:.0%} of the time goes to {longest['name']}, which is bound by {longest['bound']}")
    yield f"this plan takes {seconds / floor:,.1f} times its floor: {'; '.join(causes)}"
