"""Each folder imports only from those before it, and always relatively. No imports form a circle."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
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
    "kernel_library",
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
            folder = "kernel_library" if folder == "kernels" else folder
            if (top == "warploom" and folder in later) or (top in ("warploom", *LAYERS) and not relative):
                faults.append(f"{path.relative_to(ROOT)} imports {module}")
    assert faults == []


def source_of(name):
    """The path, as a tuple of names, of the file that defines an imported module or one of its members."""
    parts = ["kernel_library" if part == "kernels" else part for part in name.split(".")[1:2]]
    parts += name.split(".")[2:]
    while not ROOT.joinpath(*parts).is_dir():
        if ROOT.joinpath(*parts).with_suffix(".py").is_file():
            return tuple(parts)
        parts.pop()
    return (*parts, "__init__")


def circles(edges):
    """One circle for each folder whose files and subfolders import one another. A subfolder is one node."""
    graphs = defaultdict(lambda: defaultdict(set))
    for importer, imported in edges:
        if importer != imported:
            depth = next(at for at, (a, b) in enumerate(zip(importer, imported)) if a != b)
            graphs[importer[:depth]]["/".join(importer[: depth + 1])].add("/".join(imported[: depth + 1]))
    found = []
    for graph in graphs.values():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            found.append(" imports ".join(reversed(error.args[1])))
    return found


def test_a_circle_through_a_subfolder_is_found():
    edges = [(("a", "b"), ("a", "c", "x")), (("a", "c", "y"), ("a", "b"))]
    assert circles(edges) == ["a/b imports a/c imports a/b"]
    assert circles(edges[:1]) == []


def test_no_imports_form_a_circle():
    files = [*ROOT.glob("*.py"), *(path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))]
    edges = [
        (path.relative_to(ROOT).with_suffix("").parts, source_of(module))
        for path in files
        for module, _ in imports(path)
        if module.partition(".")[0] == "warploom"
    ]
    assert circles(edges) == []
