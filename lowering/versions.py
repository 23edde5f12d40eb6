"""The oldest version of PTX that a kernel needs, so that the most drivers accept it."""

import re
from functools import cache

from ..hardware.architectures import Architecture

# The PTX version that each opcode pattern needs, where that is later than some target's own version.
_NEEDS = {
    r"\.parity": "7.1",
    r"^createpolicy": "7.4",
    r"shared::cta": "7.8",
    r"^st\.async|^red.*\.v[24]\.": "8.1",
    r"^wgmma\.mma_async\.sp": "8.2",
    r"^mma.*e[45]m[23]": "8.4",
    r"ordered_metadata": "8.5",
    r"\.block(16|32)": "8.8",
}
_NEEDS_ON = {"sm_89": {r"^cvt.*e[45]m[23]": "8.1"}}
_TABLE = re.compile(r" param\d+\[(?!128\])|\.b64 param\d+\[")
_OPCODE = re.compile(r"^ +(?:@\S+ )?([a-z][^ ;]*)", re.MULTILINE)


@cache
def _needed_by(opcode: str, arch: str) -> str:
    needs = _NEEDS | _NEEDS_ON.get(arch, {})
    return max((version for pattern, version in needs.items() if re.search(pattern, opcode)), default="")


def oldest_version(text: str, target: Architecture) -> str:
    """The oldest PTX version that accepts these printed kernel bodies on the target."""
    needs = [_needed_by(opcode, target.name) for opcode in set(_OPCODE.findall(text))]
    tables = "8.1" * bool(_TABLE.search(text))  # They may take the parameters past 4 kB.
    return max([target.ptx, tables, *needs])
