"""A finished report, as a text summary, JSON or HTML."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from xml.etree.ElementTree import Element

from .markup import element, serialise

# Every rule is scoped to one class, so that a report does not restyle the rest of a notebook.
_STYLE = """
.warploom {font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; padding: 4px 24px 24px}
.warploom h1 {font-size: 22px}
.warploom h2 {font-size: 18px; margin-top: 32px; padding-top: 12px; border-top: 2px solid #d5dae3}
.warploom h3 {font-size: 15px; margin: 20px 0 6px}
.warploom p, .warploom ul {max-width: 900px; margin: 6px 0}
.warploom table {border-collapse: collapse; margin: 6px 0}
.warploom th, .warploom td {text-align: left; padding: 3px 16px 3px 0; border-bottom: 1px solid #e6e9ef}
.warploom code {font: 12px ui-monospace, monospace; overflow-wrap: anywhere}
.warploom svg {max-width: 100%; font: 11px system-ui, sans-serif}
.warploom figure {margin: 0; max-width: 100%}
.warploom figcaption, .warploom .aside {color: #5a6475; font-size: 12px}
.warploom .beside {display: flex; flex-wrap: wrap; gap: 16px 32px; align-items: flex-start}
.warploom .pane {flex: 1 1 520px; min-width: 0}
.warploom .lines {height: 360px; overflow: auto; background: #f7f8fa; border: 1px solid #d5dae3}
.warploom .lines > * {display: block; white-space: pre; font: 11px/1.5 monospace; padding: 0 6px}
.warploom .lines label:hover {background: #e3ebf7; cursor: pointer}
.warploom input {display: none}
.warploom .button {color: #2a5db0; text-decoration: underline; cursor: pointer}
.warploom .alarm {color: #d1343a; font-weight: 600}
"""


class Report:
    """The result of `explain`. It prints as a short summary, and a notebook displays it as a page."""

    def __init__(
        self, title: str, summary: str, data: dict[str, Any], draw: Callable[[], Sequence[Element]]
    ) -> None:
        self._title, self._summary, self._draw = title, summary, draw
        self.data = data
        """The figures, as plain dictionaries, lists, strings and numbers."""

    def __repr__(self) -> str:
        return self._summary

    def json(self) -> str:
        return json.dumps(self.data, indent=1, allow_nan=False) + "\n"

    def html(self) -> str:
        """Return a self-contained HTML page, which loads nothing and runs no script."""
        head = element("head", element("meta", charset="utf-8"), element("title", self._title))
        return (
            f"<!DOCTYPE html>\n{serialise(element('html', head, element('body', self._body), lang='en'))}\n"
        )

    def _repr_html_(self) -> str:
        return serialise(self._body)

    @cached_property
    def _body(self) -> Element:
        heading = element("h1", self._title)
        return element("div", element("style", _STYLE), heading, *self._draw(), class_="warploom")
