"""Damaged IR gets a diagnostic or is accepted; nothing else may happen. The damage is seeded."""

import os
import random
import re
from pathlib import Path

import pytest

import warploom as wl
from warploom.dialects.reader import parse
from warploom.dialects.writer import write

TESTS = Path(__file__).parents[1]
SEEDS = sorted([*(TESTS / "lit").rglob("*.mlir"), *(TESTS.parent / "examples").glob("*.mlir")])
MUTANTS = 400 if os.environ.get("WARPLOOM_THOROUGH") else 15
TOKEN = re.compile(r'"[^"\n]*"|\d+|[%#!@^]?[a-zA-Z_][\w.]*|%\d+|->|\S')
ODD_TOKENS = [
    "0",
    "-1",
    "?",
    "1.5",
    str(2**31),
    str(2**64),
    "index",
    "i1",
    "f32",
    '""',
    "[]",
    "()",
    "{}",
    "é",
]


def mutate(text, chance):
    """Delete, repeat or replace a token or a line. A like token often parses, and reaches the verifiers."""
    if chance.random() < 0.15:
        lines = text.splitlines()
        line = lines.pop(chance.randrange(len(lines)))
        if chance.random() < 0.7:
            lines.insert(chance.randrange(len(lines) + 1), line)
        return "\n".join(lines)
    tokens = list(TOKEN.finditer(text))
    token = chance.choice(tokens)
    kind = re.sub(r"\d", "0", re.sub("[a-zA-Z]", "a", token[0][0]))
    alike = [other[0] for other in tokens if re.sub(r"\d", "0", re.sub("[a-zA-Z]", "a", other[0][0])) == kind]
    new = chance.choice(
        ["", f"{token[0]} {token[0]}", chance.choice(ODD_TOKENS), *chance.choices(alike, k=3)]
    )
    if chance.random() < 0.3:  # Every mention at once, which keeps types consistent.
        return TOKEN.sub(lambda other: new if other[0] == token[0] else other[0], text)
    return text[: token.start()] + new + text[token.end() :]


@pytest.mark.parametrize("seed", SEEDS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_mutants_get_a_diagnostic_never_a_traceback(seed):
    chunks = [re.sub("//.*", "", chunk).strip() for chunk in seed.read_text("utf-8").split("// -----")]
    chance, refused = random.Random(seed.name), 0
    for _ in range(MUTANTS):
        mutant = mutate(chance.choice([chunk for chunk in chunks if chunk]), chance)
        try:
            try:
                module = parse(mutant, "mutant.mlir")
            except wl.CompileError as error:
                assert re.match(r"mutant\.mlir:\d+", str(error))
                refused += 1
            else:
                text = write(module)
                assert write(parse(text, "printed.mlir")) == text
        except Exception as error:
            error.add_note(f"The mutant was:\n{mutant}")
            raise
    assert refused > 0
