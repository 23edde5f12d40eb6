"""Join a convolution's narrow groups into wide ones, whose weights are block-diagonal.

Eight groups of 8 channels become one of 64, so that TMA loads whole cache lines of the image where it lies.
The tensor cores then multiply mostly by zeros, which is still several times quicker than any other way.

See `repairs` for what becomes of an infinity times those zeros.

A weight's gradient needs no repair: a wide group's gradient is stored, and only its diagonal is read.
"""

from collections.abc import Iterator

from ....hardware.architectures import Architecture
from ....hardware.cost import LINE_BYTES
from ...options import Options
from ..algebra.build import apply, constant, read, select
from ..algebra.convolutions import Convolution
from ..algebra.integers import floordiv, mod
from ..algebra.nodes import INT, Axis, Node, axes_among, axis, index, known
from ..algebra.rewrite import replace, substitute
from ..algebra.windows import innermost_first
from ..plan import Kernel
from .convolution import convolutions_in
from .repairs import can_be_repaired, marking, repair_of
from .staging import Staged, Temporaries, padded_copy


def _widened(old: Axis, group: Axis, count: int) -> tuple[Node, Axis, dict[Axis, Node]]:
    """The axis of the wide groups, an axis across one of them, and the old axes in terms of those."""
    outer, new = (
        axis(group.name, floordiv(group.extent, index(count))),
        Axis(INT, old.name, old.extent * count),
    )
    return outer, new, {group: outer * count + floordiv(new, old.extent), old: mod(new, old.extent)}


def _joined(
    kernel: Kernel, convolution: Convolution, group: Axis, count: int, temporaries: Temporaries
) -> Staged:
    """The convolution with every `count` groups joined into one."""
    node, image, other, _, _, channels, filters = convolution
    (outer, inputs, by_input), (_, outputs, by_output) = (
        _widened(x, group, count) for x in (channels, filters)
    )
    (image,), (other,) = substitute([image], by_input), substitute([other], by_input | by_output)
    axes = [{group: outer, filters: outputs, channels: inputs}.get(x, x) for x in kernel.axes]
    if convolution.sums_pixels:
        total = convolution.summed(node.bound, image, other)
        tensor, place = (
            temporaries.tensor(total, wide := axes_among(axes), kernel.op),
            mod(group, index(count)),
        )
        at = {outer: floordiv(group, index(count))}
        at |= {new: place * old.extent + old for new, old in ((inputs, channels), (outputs, filters))}
        last = kernel.with_values(replace(kernel.values, {node: read(tensor, [at.get(x, x) for x in wide])}))
        return Staged([kernel.helper(tensor)], last)
    weight = select(apply("eq", by_input[group], by_output[group]), other, constant(0, other.dtype))
    main, taps = kernel.over(axes, by_output), [x for x in node.bound if x is not channels]
    copy = padded_copy(
        weight, [x for x in (*main.axes, *taps, inputs) if x in weight.axes], kernel, temporaries
    )
    total = convolution.summed([*taps, inputs], image, copy)
    main = main.with_values(replace(main.values, {substitute([node], by_output)[0]: total}))
    main, mark = marking(main, outputs, temporaries)
    (mark,) = substitute([mark], dict.fromkeys(outer.axes, floordiv(group, index(count))))
    copying = kernel.helper(copy.tensor)
    return Staged([copying], main, repair=repair_of(kernel, mark))


def with_groups_joined(
    kernel: Kernel, temporaries: Temporaries, target: Architecture, options: Options
) -> Iterator[Staged]:
    """Rewrites with the two widest joined groups that fit in a cache line."""
    found = convolutions_in(kernel, target, options)
    if not found or not (found[0].sums_pixels or can_be_repaired(kernel)):
        return
    _, image, weight, _, _, channels, filters = convolution = found[0]
    shared = [x for x in innermost_first(kernel.stores[0].place) if x in image.axes & weight.axes]
    groups, *widths = (known(x.extent) for x in (*shared[:1], channels, filters))
    if shared and groups and all(widths):
        most = LINE_BYTES // (widths[0] * image.dtype.bytes)
        for count in [x for x in range(most, 1, -1) if groups % x == 0][:2]:
            yield _joined(kernel, convolution, shared[0], count, temporaries)
