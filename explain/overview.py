"""Builds the report on a program for its target GPU."""

from collections.abc import Iterator
from typing import Any

from . import floor
from .arithmetic import program_flops
from .kernels import call_of, figures, merged_seconds
from .markup import quantity
from .page import page
from .report import Report
from .subject import ReportSubject

SUMMARY_REMARKS = 3  # Of each kernel.
# Kernels that do less than this share of the specified arithmetic skip some, which must not count as speed.
SKIPPING = 0.9


def explain(subject: ReportSubject) -> Report:
    call = call_of(subject)
    rows = [figures(kernel, subject) for kernel in call.kernels]
    seconds, flops, moved = (
        sum(x[name] * x["launches"] for x in rows) for name in ("seconds", "flops", "bytes")
    )
    notes, card, arch = list(subject.notes), subject.card, subject.target.name
    if subject.merged and sum(x["launches"] for x in rows) > 1:
        notes.append(
            f"the kernels below are merged into one; apart, they would take {quantity(seconds, 's')}"
        )
        seconds = merged_seconds(call, subject)
    if card.arch != arch:
        notes.append(f"no card of {arch} has been measured, so times use the rates of the {card.name}")
    flops = program_flops(subject) if subject.start in ("graph", "tile") else flops
    least = floor.least_work(subject, call, flops)
    limits = least.limits(card.rates, subject.target) | {"launch": card.rates.launch}
    data = {
        "program": subject.name,
        "arch": arch,
        "card": card.name,
        "arguments": [
            f"{x.dtype}{list(x.shape)}" if x.shape else f"{x.dtype} {x}" for x in subject.arguments
        ],
        "notes": notes,
        "flops": flops,
        "bytes": moved,
        "seconds": seconds,
        "floor_seconds": min(least.floor(card.rates, subject.target), seconds),
        "floor_bytes": round(least.bytes),
        "floor_bound": max(limits, key=lambda name: limits[name]),
        "kernels": rows,
    }
    data["remarks"] = [*floor.remarks(data, subject)]
    title = f"{subject.name} on {arch}" + f" ({card.name})" * (card.arch == arch)
    lines = [f"{title}: {_totals(data)}", *(f"note: {note}" for note in (*notes, *data["remarks"]))]
    summary = "\n".join(map(_printable, [*lines, *(line for row in rows for line in _kernel_lines(row))]))
    return Report(title, summary, data, lambda: page(subject, call.kernels, data, _totals(data)))


def _printable(line: str) -> str:
    """Escape control characters, so that a name cannot send control codes to a terminal."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)


def _totals(row: dict[str, Any]) -> str:
    seconds, flops, moved = row["seconds"], row["flops"], row["bytes"]
    if not seconds:
        return "this call launches no kernel"
    work, done = quantity(flops, "FLOP"), sum(x["flops"] * x["launches"] for x in row["kernels"])
    if done < SKIPPING * flops:
        work, flops = f"{quantity(done, 'FLOP')} of a stated {work}", done
    return (
        f"{quantity(seconds, 's')} predicted, for {work} ({quantity(flops / seconds, 'FLOP/s')}) "
        f"and {quantity(moved, 'B')} ({quantity(moved / seconds, 'B/s')}); "
        f"the floor is {quantity(row['floor_seconds'], 's')}, bound by {row['floor_bound']}"
    )


def _kernel_lines(row: dict[str, Any]) -> Iterator[str]:
    times = f" x {row['launches']}" * (row["launches"] > 1)
    registers = f", {row['registers']} registers" if row["registers"] else ""
    yield f"{row['name']}: {quantity(row['seconds'], 's')}{times}, bound by {row['bound']}; {row['advice']}"
    yield (
        f"  {row['blocks']} blocks of {row['threads']} threads{registers}, "
        f"{quantity(row['shared_bytes'], 'B')} shared; "
        f"{row['resident_blocks']} per SM, {row['waves']:,.2f} waves"
    )
    yield from (f"  - {remark}" for remark in row["remarks"][:SUMMARY_REMARKS])
