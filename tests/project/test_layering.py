"""Each folder imports only from those before it, and always relatively."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = [
    "hardware",
    "dialects",
    "passes",
    "lowering",
    "interpreter",
    "runtime",
    "explain",
    "frontend",
    "kernels",
    "tools",
]


def imports(path):
    """The modules that a file imports, each with whether it does so relatively."""
    package = ".".join(("warploom", *path.parent.relative_to(ROOT).parts))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node.level > 0) for alias in node.names)


def test_every_folder_has_a_layer():
    assert sorted(path.parent.name for path in ROOT.glob("[a-z]*/__init__.py")) == sorted(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_down(layer):
    later, faults = LAYERS[LAYERS.index(layer) + 1 :], []
    for path in (ROOT / layer).rglob("*.py"):
        for module, relative in imports(path):
            top, folder, *_ = [*module.split("."), ""]
            if (top == "warploom" and folder in later) or (top in ("warploom", *LAYERS) and not relative):
                faults.append(f"{path.relative_to(ROOT)} imports {module}")
    assert faults == []
