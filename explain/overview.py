"""The report on a program for its own GPU."""

from collections.abc import Iterator
from typing import Any

from .arithmetic import program_flops
from .choices import fusions
from .kernels import figures, kernels_of
from .markup import quantity
from .page import page
from .report import Report
from .subject import Subject

SUMMARY_REMARKS = 3  # Of each kernel.
SKIPPING = 0.9  # Kernels that do less of the stated arithmetic skip some, which must not count as speed.


def explain(subject: Subject) -> Report:
    kernels, fused = kernels_of(subject), fusions(subject)
    rows = [figures(kernel, subject, fused) for kernel in kernels]
    seconds, flops, moved = (
        sum(x[name] * x["launches"] for x in rows) for name in ("seconds", "flops", "bytes")
    )
    notes, card, arch = list(subject.notes), subject.card, subject.target.name
    if card.arch != arch:
        notes.append(f"no card of {arch} has been measured, so times use the rates of the {card.name}")
    data = {
        "program": subject.name,
        "arch": arch,
        "card": card.name,
        "arguments": [
            f"{x.dtype}{list(x.shape)}" if x.shape else f"{x.dtype} {x}" for x in subject.arguments
        ],
        "notes": notes,
        "flops": program_flops(subject) if subject.start in ("graph", "tile") else flops,
        "bytes": moved,
        "seconds": seconds,
        "kernels": rows,
    }
    title = f"{subject.name} on {arch}" + f" ({card.name})" * (card.arch == arch)
    lines = [f"{title}: {_totals(data)}", *(f"note: {note}" for note in notes)]
    summary = "\n".join(map(_printable, [*lines, *(line for row in rows for line in _kernel_lines(row))]))
    return Report(title, summary, data, lambda: page(subject, kernels, data, _totals(data)))


def _printable(line: str) -> str:
    """A name must not send a terminal its control codes."""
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
        f"and {quantity(moved, 'B')} ({quantity(moved / seconds, 'B/s')})"
    )


def _kernel_lines(row: dict[str, Any]) -> Iterator[str]:
    times = f" x {row['launches']}" * (row["launches"] > 1)
    registers = f", {row['registers']} registers" if row["registers"] else ""
    yield f"{row['name']}: {quantity(row['seconds'], 's')}{times}, bound by {row['bound']}; {row['advice']}"
    yield (
        f"  {row['blocks']} blocks of {row['threads']} threads{registers}, "
        f"{quantity(row['shared_bytes'], 'B')} shared; "
        f"{row['resident_blocks']} on a multiprocessor, {row['waves']:,.2f} waves"
    )
    yield from (f"  - {remark}" for remark in row["remarks"][:SUMMARY_REMARKS])
