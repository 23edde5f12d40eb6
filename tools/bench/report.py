"""The rows that a suite produces, and their formatting."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import geometric_mean
from typing import TypeVar

Row = dict[str, str | float]
"""One case's figures by their headings, `case` first. A `failure` says why some are missing."""

Case = TypeVar("Case")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def with_progress(suite: str, cases: Sequence[Case]) -> Iterator[Case]:
    for number, case in enumerate(cases, 1):
        note(f"{suite} {number}/{len(cases)}: {case}")
        yield case


def line(row: Row) -> str:
    """Format one row as a line."""
    figures = (f"{name} {_cell(value)}" for name, value in row.items() if name != "case" and value != "")
    return f"{row['case']}: {'; '.join(figures)}"


def table(rows: Sequence[Row]) -> str:
    """Format a table for each run of rows with the same headings, and then list the failures."""
    measured = [{name: value for name, value in row.items() if name != "failure"} for row in rows]
    tables = [_table(list(group)) for _, group in groupby((row for row in measured if len(row) > 1), list)]
    failures = [f"FAILED {row['case']}: {row['failure']}" for row in rows if "failure" in row]
    return "\n\n".join([*tables, *failures])


def _table(rows: list[Row]) -> str:
    headings = list(rows[0])
    ratios = {name: [float(row[name]) for row in rows] for name in headings if "ratio" in name}
    if ratios and len(rows) > 1:
        for label, fold in (("geometric mean", geometric_mean), ("lowest", min)):
            rows.append({"case": label, **{name: fold(values) for name, values in ratios.items()}})
    cells = [headings, *([_cell(row.get(name, "")) for name in headings] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    lines = ("  ".join([case.ljust(first), *map(str.rjust, rest, widths)]) for case, *rest in cells)
    return "\n".join(map(str.rstrip, lines))


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.{3 if value < 10 else 1 if value < 100 else 0}f}"
