"""Questions about tensor, memref and scalar types, asked the same way of all three."""

from collections.abc import Sequence

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType
from xdsl.ir import Attribute


def shape_of(type: Attribute) -> tuple[int, ...]:
    """A scalar has no axes. An extent written `?` is `DYNAMIC_INDEX`."""
    return type.get_shape() if isinstance(type, TensorType | MemRefType) else ()


def element_of(type: Attribute) -> Attribute:
    return type.element_type if isinstance(type, TensorType | MemRefType) else type


def may_be_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes can turn out the same once their `?` extents are known."""
    return len(first) == len(second) and all(a == b or DYNAMIC_INDEX in (a, b) for a, b in zip(first, second))


def listed(types: Sequence[Attribute]) -> str:
    return f"({', '.join(map(str, types))})"
