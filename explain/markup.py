"""Builds HTML and SVG as element trees.

Strings always become text, so names and sources cannot inject markup.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

Child: TypeAlias = Element | str | None

PALETTE = ("#4e79a7", "#f28e2b", "#59a14f", "#b07aa1", "#76b7b2", "#edc948", "#ff9da7", "#9c755f")
ALARM = "#d1343a"


def element(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """`class_` and `font_size` stand for `class` and `font-size`. A child that is None is left out."""
    spelled = {
        key.rstrip("_").replace("_", "-"): f"{value:.6g}" if isinstance(value, float) else str(value)
        for key, value in attributes.items()
    }
    node = Element(name, spelled)
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif child and len(node):
            node[-1].tail = (node[-1].tail or "") + child
        elif child:
            node.text = (node.text or "") + child
    return node


def serialise(node: Element) -> str:
    """Serialise an element to ASCII, escaping any other characters."""
    return tostring(node, encoding="us-ascii", method="html").decode()


def prose(text: str) -> list[Child]:
    """Split text into children, turning each part between backticks into code."""
    return [element("code", part) if n % 2 else part for n, part in enumerate(text.split("`"))]


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    head = [element("tr", *(element("th", heading) for heading in headings))] if headings else []
    return element("table", *head, *(element("tr", *(element("td", x) for x in row)) for row in rows))


def bullets(items: Iterable[Child]) -> Element:
    return element("ul", *(element("li", item) for item in items))


def svg(width: float, height: float, description: str, *shapes: Child) -> Element:
    box = f"0 0 {width:g} {height:g}"
    return element("svg", *shapes, viewBox=box, width=width, role="img", aria_label=description)


def box(x: float, y: float, width: float, height: float, fill: str, tip: str = "") -> Element:
    return element(
        "rect", element("title", tip) if tip else None, x=x, y=y, width=width, height=height, fill=fill
    )


def label(x: float, y: float, text: str, anchor: str = "start", **attributes: str | float) -> Element:
    return element("text", text, x=x, y=y, text_anchor=anchor, **attributes)


def quantity(value: float, unit: str) -> str:
    """Format three significant figures with an SI prefix: `quantity(2.5e-5, "s")` is `25 us`."""
    value = float(f"{value:.3g}")
    prefixes = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
    prefix = next((name for name, scale in prefixes.items() if abs(value) >= scale), "")
    return f"{value / prefixes[prefix]:.4g} {prefix}{unit}".rstrip()
