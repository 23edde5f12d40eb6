"""Keys and digests that are equal for IR that differs only in its value names and source locations."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects.internals import operands_of, ops_in
from ...dialects.location import where


def structure_of(
    ops: Iterable[Operation], inputs: Sequence[SSAValue] = (), opaque: tuple[type[Operation], ...] = ()
) -> tuple[Hashable, ...]:
    """`ops` come in the order of a walk, and take `inputs` from outside. An `opaque` op's attributes are
    left out.
    """
    numbers = {value: number for number, value in enumerate(inputs)}
    parts: list[Hashable] = [value.type for value in inputs]
    for op in ops:
        parts += op.name, *map(numbers.__getitem__, operands_of(op))
        if type(op) not in opaque:
            parts += *op.properties.items(), *op.attributes.items()
        defined: list[SSAValue] = list(op.results)
        for region in op.regions:
            parts.append(tuple((len(block.args), len(ops_in(block))) for block in region.blocks))
            defined += (argument for block in region.blocks for argument in block.args)
        for value in defined:
            numbers[value] = len(numbers)
            parts.append(value.type)
    return tuple(parts)


def places_of(ops: Iterable[Operation]) -> tuple[list[str], tuple[int, ...]]:
    """Return the ops' distinct source locations, and the position among them of each op's."""
    places: dict[str, int] = {}
    sharing = tuple(places.setdefault(where(op), len(places)) for op in ops)
    return list(places), sharing


class Digester:
    """Digests keys that hold attributes, in the same way in every process."""

    def __init__(self) -> None:
        self._texts: dict[Attribute, str] = {}
        self._seen: dict[int, tuple[Attribute, str]] = {}
        """The same by identity, since an attribute is slow to hash and most occur many times."""

    def digest(self, key: object) -> str:
        return hashlib.sha256(self._text(key).encode(errors="surrogatepass")).hexdigest()

    def _text(self, part: Any) -> str:
        if type(part) is tuple:
            return f"({','.join(map(self._text, part))})"
        if known := self._seen.get(id(part)):
            return known[1]
        if Attribute not in type(part).__mro__:
            return repr(part)
        if (text := self._texts.get(part)) is None:
            is_dense = isinstance(part, DenseIntOrFPElementsAttr)
            text = f"{part.type}{hashlib.sha256(part.data.data).hexdigest()}" if is_dense else str(part)
            self._texts[part] = text
        self._seen[id(part)] = part, text
        return text
