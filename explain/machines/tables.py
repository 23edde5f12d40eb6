"""Builds the report of any machine model: a few lines, some totals, and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any
from xml.etree.ElementTree import Element

from ..arithmetic import program_flops
from ..markup import element, table
from ..report import Report
from ..subject import ReportSubject


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format(value, {float: ".3g", int: ","}.get(type(value), ""))


def model_report(
    subject: ReportSubject,
    settings: Any,
    machine: str,
    lines: Sequence[str],
    totals: Mapping[str, Any],
    tables: Mapping[str, Sequence[Mapping[str, Any]]],
) -> Report:
    title = f"{subject.name} on {machine}"
    lines = [
        "This is a model, not a measurement of any chip.",
        *lines,
        *(f"Note: {x}." for x in subject.notes),
    ]

    def draw() -> list[Element]:
        parts = [element("p", line) for line in lines]
        for name, rows in tables.items():
            if rows:
                cells = ([_cell(value) for value in row.values()] for row in rows)
                parts += [element("h2", name.capitalize()), table(list(rows[0]), cells)]
        return parts

    data = {"model": asdict(settings), "flops": program_flops(subject), **totals, **tables}
    return Report(title, "\n  ".join([title, *lines]), data, draw)
