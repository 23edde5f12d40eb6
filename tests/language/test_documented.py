"""Whatever is public has its line in the manual, and the manual names nothing that is not there."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import warploom as wl
from warploom import expert, kernels
from warploom.frontend.language.calls import JitKernel
from warploom.frontend.language.launches import Barrier
from warploom.frontend.language.shared import Shared
from warploom.frontend.language.tiles import Tile
from warploom.frontend.language.views import View
from warploom.passes.options import Options

DOCS = Path(__file__).parents[2] / "docs"
PLUMBING = {"of", "as_value", "window", "refuse_arithmetic"}  # What the translator calls on a view.


def members(kind):
    return [name for name in vars(kind) if not name.startswith("_") and name not in PLUMBING]


@pytest.mark.parametrize(
    ("page", "prefix", "names"),
    [
        ("api.md", r"@?wl\.", wl.__all__),
        ("api.md", "", kernels.__all__),
        ("api.md", "", [field.name for field in fields(Options)]),
        ("api.md", r"kernel\.", members(JitKernel)),
        ("api.md", r"x\.", members(View)),
        ("api.md", r"(t|wl)\.", members(Tile)),
        ("expert.md", "", expert.__all__),
        ("expert.md", r"s\.", members(Shared)),
        ("expert.md", r"b\[slot\]\.", members(Barrier)),
    ],
)
def test_nothing_public_is_missing(page, prefix, names):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert [name for name in names if not re.search(rf"`{prefix}{name}\b", text)] == []


def test_every_name_in_the_manual_exists():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    assert [name for name in set(re.findall(r"\bwl\.(\w+)", text)) if not hasattr(wl, name)] == []
