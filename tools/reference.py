"""Writes the reference pages for dialects and passes from their docstrings.

python -m warploom.tools.reference docs/reference
"""

import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path

from xdsl.passes import ModulePass

from ..dialects.registry import DIALECTS, OWN_DIALECTS
from ..dialects.upstream import extras, sugar
from ..dialects.upstream.expansion import Sugar
from ..dialects.upstream.normalise import EXPANSIONS
from ..interpreter.graph.machine import MEANINGS
from .command import write_whole
from .universe import UNIVERSE

NOTICE = "<!-- Written from the docstrings by `make docs`. Edit those, not this. -->"
WIDTH = 110


def own_docstring(thing: object) -> str:
    """Return a class's or module's own docstring, never an inherited one."""
    return inspect.cleandoc(vars(thing).get("__doc__") or "")


def is_example(paragraph: str) -> bool:
    """Whether a docstring's paragraph is IR: it starts with a value, a type, an attribute or an op's name."""
    return re.match(r"\s*([%!#]|[a-z_]+\.[a-z_])", paragraph) is not None


def _paragraphs(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        yield f"```mlir\n{textwrap.dedent(paragraph)}\n```" if is_example(paragraph) else paragraph


def dialect_docstring(name: str) -> str:
    return own_docstring(import_module(f"..dialects.{name}", __package__))


def _dialect_page(name: str) -> Iterator[str]:
    dialect = DIALECTS[name]()
    yield f"# `{name}`"
    yield from _paragraphs(dialect_docstring(name))
    for title, members in (("Types and attributes", dialect.attributes), ("Ops", dialect.operations)):
        if members := list(members):
            yield f"## {title}"
        for member in members:
            yield f"### `{member.name}`"
            yield from _paragraphs(own_docstring(member))


def _listed(names: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), WIDTH, break_on_hyphens=False)


def graph_ops() -> set[str]:
    """The upstream ops that the interpreter knows, or that are rewritten as they are read."""
    dialects = [DIALECTS[name]() for name in DIALECTS.keys() - {*OWN_DIALECTS, "hlo"}]
    rewritten = (op.name for dialect in dialects for op in dialect.operations if issubclass(op, Sugar))
    return {*MEANINGS, *EXPANSIONS, *rewritten, *(op.name for op in (*extras.OPS, *sugar.OPS)), "func.func"}


def _graph_page() -> Iterator[str]:
    yield "# Ops of the graph level"
    yield "These upstream ops are read and interpreted, in custom and generic form. MLIR defines them."
    names = graph_ops()
    for dialect in sorted({name.partition(".")[0] for name in names}):
        yield f"## `{dialect}`"
        yield _listed([name.partition(".")[2] for name in names if name.startswith(f"{dialect}.")])


def _pass_section(kind: type[ModulePass]) -> Iterator[str]:
    yield f"## `{kind.name}`"
    # A dataclass with no docstring is given its signature as one.
    summary = re.sub(rf"^{kind.__name__}\(.*", "", own_docstring(kind), flags=re.DOTALL)
    module = sys.modules[kind.__module__]
    alone = sum(factory().__module__ == kind.__module__ for factory in UNIVERSE.all_passes.values()) == 1
    yield own_docstring(module) if alone else summary
    options = [
        f"`{x.name}`" + ("" if x.default in (None, MISSING) else f" ({x.default})") for x in fields(kind)
    ]
    if options:
        yield textwrap.fill(f"Options: {', '.join(options)}.", WIDTH)


def _passes_page() -> Iterator[str]:
    yield "# Passes"
    yield "Run one as `warploom-opt FILE -p 'NAME{option=value}'`. Defaults are in brackets."
    for factory in UNIVERSE.all_passes.values():
        yield from _pass_section(factory())


def _index_page() -> Iterator[str]:
    yield "# Reference"
    rows = {
        "passes": "Every pass and pipeline, with its options.",
        "graph": "The upstream ops that are read.",
    }
    for name in OWN_DIALECTS:
        rows[name] = " ".join(dialect_docstring(name).partition("\n\n")[0].split())
    yield "\n".join(
        ["| Page | Holds |", "| --- | --- |", *(f"| [{n}]({n}.md) | {text} |" for n, text in rows.items())]
    )


def pages() -> dict[str, str]:
    """Map each page's file name to its text."""
    paragraphs = {name: _dialect_page(name) for name in OWN_DIALECTS}
    paragraphs |= {"README": _index_page(), "graph": _graph_page(), "passes": _passes_page()}
    return {
        f"{name}.md": "\n\n".join([NOTICE, *filter(None, page)]) + "\n" for name, page in paragraphs.items()
    }


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in pages().items():
        write_whole(str(folder / name), text.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
