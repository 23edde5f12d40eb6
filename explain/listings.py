"""Shows the source beside each level of IR and the PTX, linked by source location.

Each line is the label of a radio button for its source location, and CSS rules hide the lines of other
locations. The page therefore needs no script.
"""

import hashlib
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from xml.etree.ElementTree import Element

from ..dialects import source
from ..dialects.levels import LEVELS
from ..dialects.writer import write
from ..errors import CompileError
from .instructions import unescaped
from .markup import element
from .subject import ReportSubject

Place = tuple[str, int]
"""A file and a line."""
Line = tuple[Place | None, str]

MAX_LINES, MAX_COLUMNS = 40_000, 400  # Of a pane. A constant can make a line megabytes long.
CONTEXT_LINES = 2
SOURCE_SUFFIXES = (".py", ".mlir")  # A location can name any file, but a report may quote only these kinds.

_LOCATION = re.compile(r' ?loc\((?:"((?:[^"\\]|\\.)*)":(\d+):\d+|unknown)\)')


def place_of(location: str | None) -> Place | None:
    found = re.fullmatch(r"(.*):(\d+):\d+", location or "", re.DOTALL)
    return (found[1], int(found[2])) if found else None


class Sources:
    """The lines of the files that locations name, where those can be read."""

    def __init__(self) -> None:
        self._files: dict[str, list[str]] = {}

    def lines(self, file: str) -> list[str]:
        if file not in self._files:
            self._files[file] = []
            with suppress(CompileError, OSError, ValueError):
                if Path(file).suffix in SOURCE_SUFFIXES and Path(file).is_file():
                    self._files[file] = re.split(r"\r\n?|\n", source.load(file))
                elif file in linecache.cache:  # A notebook's cell.
                    self._files[file] = [line.rstrip("\n") for line in linecache.getlines(file)]
        return self._files[file]

    def line(self, place: Place) -> str:
        return "".join(self.lines(place[0])[place[1] - 1 : place[1]])

    def excerpts(self, places: set[Place]) -> Iterator[Line]:
        for file in sorted({file for file, _ in places if self.lines(file)}):
            lines = self.lines(file)
            yield None, f"// {file}"
            near = {
                n + step
                for name, n in places
                if name == file
                for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)
            }
            for number in sorted(near.intersection(range(1, len(lines) + 1))):
                yield (file, number) if (file, number) in places else None, f"{number:4} {lines[number - 1]}"


def _ir_lines(text: str) -> Iterator[Line]:
    for line in text.splitlines():
        file, number = [("", ""), *_LOCATION.findall(line)][-1]
        spelled = re.sub(
            rb"\\([0-9A-Fa-f]{2}|.)",
            lambda x: bytes.fromhex(x[1].decode()) if x[1][1:] else x[1],
            file.encode(),
        )
        yield (spelled.decode(errors="replace"), int(number)) if number else None, _LOCATION.sub("", line)


def _ptx_lines(text: str) -> Iterator[Line]:
    place = None
    for line in text.splitlines():
        if line.startswith("    // at "):
            place = place_of(unescaped(line.removeprefix("    // at ")))
        else:
            yield place, line


def listings(subject: ReportSubject, kernels: Sequence[str], sources: Sources) -> Element:
    """Build the listings. `kernels` holds the annotated PTX of the kernels that the call launches."""
    levels = LEVELS[LEVELS.index(subject.start) : -1]
    panes = {level: [*_ir_lines(write(subject.at(level), locations=True))] for level in levels}
    lowered: dict[str, list[Line]] = {**panes, "PTX": [line for text in kernels for line in _ptx_lines(text)]}
    places = {place for lines in lowered.values() for place, _ in lines if place}
    # The prefix keeps these IDs distinct from those of other reports in the same notebook.
    stem = "at" + hashlib.sha256(repr((sorted(places), kernels)).encode()).hexdigest()[:6]
    names = {place: f"{stem}-{number}" for number, place in enumerate(sorted(places))}
    rules = "".join(
        f"#{x}:checked ~ * .lowered > :not(.{x}) {{display: none}}\n"
        f"#{x}:checked ~ * .{x} {{background: #fff3c4}}\n"
        for x in names.values()
    )
    excerpts = [*sources.excerpts(places)]
    if excerpts and all(file.endswith(".mlir") for file, _ in places):
        lowered.pop("graph", None)  # The source itself is that level.
    return element(
        "div",
        element("style", rules),
        *(element("input", type="radio", name=stem, id=x) for x in (stem, *names.values())),
        element(
            "p",
            "Click a line to see only the code from the same source line. ",
            element("label", "Show all", for_=stem, class_="button"),
        ),
        element(
            "div",
            _pane("source", excerpts, names, "lines") if excerpts else None,
            *(_pane(title, lines, names, "lines lowered") for title, lines in lowered.items()),
            class_="beside",
        ),
    )


def _pane(title: str, lines: Sequence[Line], names: Mapping[Place, str], kind: str) -> Element:
    runs = []
    for place, run in groupby(lines[:MAX_LINES], lambda line: line[0]):
        text = "\n".join(text[:MAX_COLUMNS] + " ..." * (len(text) > MAX_COLUMNS) for _, text in run)
        runs.append(
            element("label", text, for_=names[place], class_=names[place]) if place else element("span", text)
        )
    if len(lines) > MAX_LINES:
        runs.append(element("span", f"... and {len(lines) - MAX_LINES:,} more lines"))
    return element("div", element("h3", title), element("div", *runs, class_=kind), class_="pane")
