"""Draw the speed ratios in a file from `warploom-bench --json` as an SVG: a bar for each case, from 1.

python -m warploom.tools.bench.plot results.json ratios.svg [SUITE ...]
"""

import json
import sys
from collections.abc import Mapping, Sequence
from html import escape
from math import log2
from pathlib import Path
from statistics import geometric_mean

from ..command import ArgumentParser, ToolError, exit_status, write_whole
from .report import Row

TOOL = "python -m warploom.tools.bench.plot"
LINE, WIDTH, AXIS = 15, 640, 380  # In pixels: a case's height, the picture's width, and where 1x lies.
DOUBLING = 150  # The scale is logarithmic, so that a gain and the loss that undoes it are equally long.
GAIN, LOSS, INK = "#2a78c2", "#d9622b", "#333"


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + LINE - 4}"{more}>{escape(text)}</text>'


def _bar(y: int, case: str, ratio: float) -> list[str]:
    end = AXIS + DOUBLING * max(min(log2(ratio), 1.4), -1)
    shape = f'x="{min(end, AXIS):.1f}" y="{y + 2}" width="{abs(end - AXIS):.1f}" height="{LINE - 4}"'
    return [
        _text(16, y, case),
        f'<rect {shape} fill="{GAIN if ratio >= 1 else LOSS}"/>',
        _text(max(end, AXIS) + 4, y, f"{ratio:.2f}x"),
    ]


def picture(suites: Mapping[str, Sequence[Row]]) -> str:
    """Return an SVG that shows the rows that have a `ratio`."""
    parts, y = list[str](), 0
    for suite, rows in suites.items():
        if not (ratios := {str(row["case"]): float(row["ratio"]) for row in rows if "ratio" in row}):
            continue
        title = f"{suite}: speed against the peer, geometric mean {geometric_mean(ratios.values()):.2f}x"
        parts.append(_text(8, y + LINE // 2, title, ' font-weight="bold"'))
        top = y = y + 2 * LINE
        for case, ratio in ratios.items():
            parts += _bar(y, case, ratio)
            y += LINE
        parts.append(f'<path d="M{AXIS} {top}V{y}" stroke="{INK}"/>')
    if not parts:
        raise ToolError("those suites have no `ratio` to draw; run `warploom-bench shapes --json FILE` first")
    size = f'width="{WIDTH}" height="{y + LINE}"'
    style = f'font-family="sans-serif" font-size="11" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _draw(results: str, output: str, names: Sequence[str]) -> int:
    try:
        suites = json.loads(Path(results).read_text())["suites"]
        drawn = picture({name: suites[name] for name in names or suites})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ToolError(
            f"{results} does not hold those suites ({error}); give a file from `--json`"
        ) from None
    write_whole(output, drawn.encode())
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog=TOOL, description=__doc__)
    parser.add_argument("results", metavar="JSON")
    parser.add_argument("output", metavar="SVG")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="all by default")
    options = parser.parse_args(arguments)
    return exit_status(TOOL, lambda: _draw(options.results, options.output, options.suites))


if __name__ == "__main__":
    sys.exit(main())
