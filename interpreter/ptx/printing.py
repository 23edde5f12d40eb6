"""`call (status), vprintf, (text, values)`, the one function that a kernel may call."""

from __future__ import annotations

import re

import numpy as np

from .decoding import U32, U64, Operands, semantics
from .state import LANE_NUMBERS, Action, Lanes, WarpState

_FIELD = re.compile(r"%%|%([-+ #0]*\d*(?:\.\d+)?)(?:ll([dux])|([efg]))")
_READ_AS = {"d": np.int64, "u": np.uint64, "x": np.uint64, "e": np.float64, "f": np.float64, "g": np.float64}


def _format(text: str, state: WarpState, lane: int, address: int) -> str:
    """Each field takes the next 64-bit word of local memory."""
    words = iter(range(address, address + U64.itemsize * len(text), U64.itemsize))

    def fill(field: re.Match[str]) -> str:
        if not (letter := field[2] or field[3]):
            return "%"
        return f"%{field[1]}{letter}" % state.local[next(words)].view(_READ_AS[letter])[lane]

    return _FIELD.sub(fill, text)


@semantics(r"call(?:\.uni)?")
def _call(operands: Operands) -> Action:
    if operands.names(1) != ("vprintf",):
        raise operands.refuse("the simulator can call only vprintf")
    operands.target(0, U32)
    text, values = operands.vector(2, U64, 2)
    symbols, strings = operands.slots.symbols, operands.slots.source.strings
    texts = {
        symbols[name]: data.partition(b"\0")[0].decode(errors="replace") for name, data in strings.items()
    }

    def run(state: WarpState, lanes: Lanes) -> None:
        for lane in LANE_NUMBERS[lanes].tolist():
            at, address = (int(state.registers[slot].view(U64)[lane]) for slot in (text, values))
            try:
                print(_format(texts[at], state, lane, address), end="")
            except KeyError:
                fix = "pass a global string, and a local array with a stored word for each of its fields"
                raise state.error(
                    operands.site, "vprintf is given an address that holds nothing", fix
                ) from None

    return run
