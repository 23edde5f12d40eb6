"""Which matmuls are convolutions, and what part each of their axes plays.

One operand, the image, is read at `a * pixel + b * tap`. In a convolution the sum runs over the taps and
the image's channels. In a weight's gradient it runs over the pixels. With a filter of one tap nothing slides,
and the pixels are simply the side of the matmul that has several axes.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from .integers import estimate, linear, points
from .matmuls import Matmul
from .memo import remembered
from .nodes import Axis, Node, Read, Reduce, Sum, Times, in_order, known
from .rewrite import find, reduce
from .windows import innermost_first

_PIXELS_TO_TAPS = 4  # A sum runs over pixels if its sliding axes span this many times more than the others.


class Slide(NamedTuple):
    """The image is read at `stride * pixel + dilation * tap`. The two factors have no common divisor."""

    pixel: Axis
    tap: Axis
    stride: int
    dilation: int


class Convolution(NamedTuple):
    node: Reduce
    image: Node
    other: Node
    """The weight; or the result's gradient, if the sum runs over the pixels."""
    pixels: tuple[Axis, ...]
    """Outermost first. They include the batch."""
    slides: tuple[Slide, ...]
    channels: Axis
    """The image's channels."""
    filters: Axis
    """The longest axis that only the other operand has."""

    @property
    def sums_pixels(self) -> bool:
        return self.pixels[0] in self.node.bound

    def summed(self, over: Sequence[Axis], image: Node, other: Node) -> Node:
        """The same convolution with other operands."""
        return reduce("add", over, Times(self.node.dtype, self.node.body.detail, image, other))


def _pairs(operand: Node, bound: tuple[Axis, ...], own: tuple[Axis, ...]) -> dict[Axis, Slide]:
    """The summed axes that share an index with an axis that only this operand has, which is the `pixel`."""
    found: dict[Axis, Slide] = {}
    for node in find(Sum, [operand]):
        summed, free = node.axes.intersection(bound), node.axes.intersection(own)
        if len(summed) == len(free) == 1 and (form := linear(node)):
            (tap,), (pixel,) = summed, free
            if (a := known(form[0][pixel])) and (b := known(form[0][tap])):
                divisor = gcd(a, b) * (1 if a > 0 else -1)
                found.setdefault(pixel, Slide(pixel, tap, a // divisor, b // divisor))
    return found


def _longest(axes: set[Axis]) -> Axis | None:
    return max(reversed(in_order(axes)), key=lambda axis: estimate(axis.extent), default=None)


@remembered
def as_convolution(matmul: Matmul) -> Convolution | None:
    node, groups = matmul.node, [matmul.rows, matmul.columns]
    if not isinstance(node.body, Times) or node.body.scale:
        return None
    operands = sorted(node.body.sides, key=lambda operand: matmul.rows[0] not in operand.axes)
    pairs = [list(_pairs(operand, node.bound, own).values()) for operand, own in zip(operands, groups)]
    side = max((0, 1), key=lambda k: (points(x for pair in pairs[k] for x in pair[:2]), len(groups[k])))
    image, slides, own = operands[side], pairs[side], groups[side]
    largest = max(find(Read, [image]), key=lambda access: points(access.axes), default=None)
    order = innermost_first(largest) if largest else []
    if slides:
        # The formula does not tell pixels from taps. There are more pixels, and the channels are often last.
        keeps_last = order[:1] and order[0] in own and all(x.pixel is not order[0] for x in slides)
        ratio = 1 if keeps_last else _PIXELS_TO_TAPS
        sums_pixels = points(x.tap for x in slides) > ratio * points(x.pixel for x in slides)
    elif (sums_pixels := len(node.bound) > 1) == (len(own) > 1):
        return None
    if sums_pixels:
        signs = (1 if x.dilation > 0 else -1 for x in slides)
        slides = [Slide(x.tap, x.pixel, x.dilation * sign, x.stride * sign) for x, sign in zip(slides, signs)]
    pixels, across = (node.bound, own) if sums_pixels else (own, node.bound)
    channels = _longest(set(across) - {slide.tap for slide in slides})
    if channels is None and len(node.bound) > 1 and order[:1] and order[0] in across:
        channels = order[0]  # A row of taps and their channels, as one axis.
        slides = [slide for slide in slides if slide.tap is not channels]
    filters = _longest(set(groups[1 - side]))
    if channels is None or filters is None or len({slide.tap for slide in slides}) < len(slides):
        return None
    outermost_first = [*(x for x in pixels if x not in order), *(x for x in reversed(order) if x in pixels)]
    return Convolution(
        node, image, operands[1 - side], tuple(outermost_first), tuple(slides), channels, filters
    )
