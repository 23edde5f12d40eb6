"""Every op's docstring shows IR that parses."""

import re

import pytest

from warploom.dialects.reader import parse
from warploom.dialects.registry import DIALECTS, OWN_DIALECTS, context
from warploom.dialects.upstream.parser import UpstreamParser
from warploom.dialects.writer import write
from warploom.tools.reference import dialect_docstring, is_example, own_docstring


def examples_of(dialect):
    ops = DIALECTS[dialect]().operations
    return {op.name: "\n".join(filter(is_example, own_docstring(op).split("\n\n"))) for op in ops}


@pytest.mark.parametrize("dialect", OWN_DIALECTS)
def test_each_op_of_ours_has_an_example_that_survives_printing(dialect):
    examples = examples_of(dialect)
    assert [name for name, example in examples.items() if name not in example] == []
    declared = re.search(r"^    %.*", dialect_docstring(dialect), re.MULTILINE | re.DOTALL)
    body = "\n".join(examples.values())
    # An example is a fragment, which the verifier would want to see inside a whole kernel.
    text = write(
        parse(f"func.func @f({declared[0] if declared else ''}) {{\n{body}\n}}", dialect, checked=False)
    )
    assert write(parse(text, dialect, checked=False)) == text


UPSTREAM = {name: text for name, text in (examples_of("linalg") | examples_of("tm_tensor")).items() if text}


@pytest.mark.parametrize("name", UPSTREAM)
def test_each_upstream_example_verifies(name):
    op = UpstreamParser(context(), UPSTREAM[name], name).parse_operation()
    assert op.name == name
    op.verify()
