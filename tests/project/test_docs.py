"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import re
import runpy
from pathlib import Path

import pytest

from warploom.tools import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
# A block fenced as ```python is run. One that needs a GPU is fenced as ```python gpu.
BLOCK = re.compile(r"^```python( gpu)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page, with_gpu):
    """The page's Python blocks as one program, each on the lines that it has in the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if with_gpu or not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def scripts():
    for page in PAGES:
        on_cpu, on_gpu = script_of(page, False), script_of(page, True)
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_gpu != on_cpu:
            yield pytest.param(page, on_gpu, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "script"), list(scripts()))
def test_python_examples_run(page, script, tmp_path, monkeypatch):
    for package in re.findall(r"^import (torch|triton|jax)", script, re.MULTILINE):
        pytest.importorskip(package)
    if "tosa." in script or "import jax" in script:
        pytest.importorskip("iree.compiler", reason="needs the extra `stablehlo`")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    file = tmp_path / f"{page.stem}_md.py"  # A real file, since @wl.kernel reads its function's source.
    file.write_text(script, encoding="utf-8")
    runpy.run_path(str(file), run_name="__main__")


def leads_somewhere(page, link):
    """Whether the file exists, and has the heading that the link names."""
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)]+)", prose)
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_reference_is_current():
    written = {
        path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs" / "reference").iterdir()
    }
    assert written == reference.pages(), "run `make docs`"
