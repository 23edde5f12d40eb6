"""Copy a convolution's operands into the form in which TMA can load them.

An image is copied to [group, *pixels, channel], and zeros fill its channels up to a whole vector or swizzle
atom. Whatever computes it, such as a norm and an activation, is computed once, in that copy. The copy has at
most one element for each position that the filter covers, and never one for each tap.

With few channels, a box would have very short rows. But the taps along a row of the image read neighbouring
pixels, so they and their channels are one contiguous run, which can be the matmul's K. TMA is slow on
rows that end inside a box, so filler taps may lengthen the run.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from math import gcd

from ....hardware.architectures import VECTOR_BYTES, Architecture
from ....hardware.cost import LINE_BYTES
from ...options import Options
from ..algebra.boxes import zero_padded
from ..algebra.build import all_of, apply, constant, in_range, read, select
from ..algebra.convolutions import Convolution, Slide
from ..algebra.integers import (
    floordiv,
    mod,
    never_negative,
    unflatten,
)
from ..algebra.nodes import (
    F32,
    INT,
    TRUE,
    ZERO,
    Axis,
    Node,
    Read,
    Tensor,
    Times,
    axes_among,
    in_order,
    index,
    is_call,
    known,
    product,
)
from ..algebra.rewrite import find, guarded, has_loop, reduce, replace, substitute
from ..fusion.axes import share_rows, split_axes
from ..plan import Kernel
from .convolution import contiguous_axes, convolutions_in
from .emulation import in_parts
from .repairs import can_be_repaired, marking, repair_of
from .staging import Staged, Temporaries, lengthened, overlaps, padded_copy
from .workload import Sample

_GROWTH = 3  # A copy of three 16-bit channels has eight.


def _by_position(
    image: Node, slides: Sequence[Slide]
) -> tuple[Node, dict[Axis, Axis], dict[Axis, Node]] | None:
    """The image over the positions that its windows cover; each pixel axis's position; and where that is."""
    values, positions, places = dict[Axis, Node](), dict[Axis, Axis](), dict[Axis, Node]()
    for pixel, tap, stride, dilation in slides:
        reach = (tap.extent - 1) * dilation
        first, span = (ZERO, reach) if dilation > 0 else (reach, reach * -1)
        extent = apply("max", (pixel.extent - 1) * stride + span + 1, ZERO)
        positions[pixel] = position = Axis(INT, pixel.name, extent)
        places[position] = pixel * stride + tap * dilation - first
        # Any pixel and tap that give this position will do, even if they are out of range.
        pixels = pow(stride, -1, abs(dilation))
        values |= {
            pixel: (position + first) * pixels,
            tap: (position + first) * ((1 - stride * pixels) // dilation),
        }
    (unslid,) = substitute([image], values)
    if substitute([unslid], places)[0] is not image or any(map(overlaps, find(Read, [unslid]))):
        return None
    return unslid, positions, places


def _arranged(operand: Node, kernel: Kernel, inner: Sequence[Axis]) -> list[Axis]:
    """An operand's axes, with `inner` last and those that only choose a matrix first."""
    outer = [axis for axis in (*kernel.axes, *in_order(operand.axes)) if axis not in inner]
    return [axis for axis in dict.fromkeys([*outer, *inner]) if axis in operand.axes]


def _interior(image: Node, position: Axis, stride: int) -> tuple[Node, Node]:
    """The first of the positions that are not zero padding and their number, if a load can pad the others."""
    start, stop = ZERO, position.extent
    for condition in zero_padded(image)[1]:
        if is_call(condition, "ge") and condition.operands[1] is ZERO and condition.axes == {position}:
            low, high = position - condition.operands[0], position + condition.operands[0] + 1
            start = start if low.axes else apply("max", start, low)
            stop = stop if high.axes else apply("min", stop, high)
    count = known(stop - start) or 0
    count += -count % stride
    fits = count > 1 and never_negative(position.extent - start - count)
    return (start, index(count)) if fits else (ZERO, position.extent)


def _with_one_channel_axis(convolution: Convolution) -> Convolution:
    """Fusion divides the channels where a group norm reads them. The copy hides that from the sum."""
    node, taps = convolution.node, [slide.tap for slide in convolution.slides]
    parts = [axis for axis in node.bound if axis not in taps]
    if convolution.sums_pixels or len(parts) < 2:
        return convolution
    channels = Axis(INT, parts[0].name, product(axis.extent for axis in parts))
    values = dict(zip(parts, unflatten(channels, [axis.extent for axis in parts])))
    image, other = substitute([convolution.image, convolution.other], values)
    return convolution._replace(image=image, other=other, channels=channels)


class _Repacker:
    def __init__(self, kernel: Kernel, temporaries: Temporaries, sample: Sample) -> None:
        self.kernel, self.temporaries, self.sample = kernel, temporaries, sample

    def _copy(self, operand: Node, inner: Sequence[Axis]) -> Read:
        return padded_copy(operand, _arranged(operand, self.kernel, inner), self.kernel, self.temporaries)

    def _image(self, convolution: Convolution) -> Node | None:
        if not (found := _by_position(convolution.image, convolution.slides)):
            return None
        image, positions, places = found
        # A sum over pixels needs a window that ends with them, so there the padding is written out.
        strides, inside = {slide.pixel: slide.stride for slide in convolution.slides}, TRUE
        for pixel in () if convolution.sums_pixels else convolution.pixels:
            start, count = _interior(image, whole := positions.get(pixel, pixel), strides.get(pixel, 1))
            if count is not whole.extent:
                positions[pixel] = part = Axis(INT, whole.name, count)
                (image,) = substitute([image], {whole: part + start})
                places[part] = places.pop(whole, pixel) - start
                inside = all_of([inside, in_range([places[part]], [count])])
        inner = [*(positions.get(x, x) for x in convolution.pixels), convolution.channels]
        (copy,) = substitute([self._copy(image, inner)], places)
        return select(inside, guarded(copy, inside), constant(0, copy.dtype))

    def by_channels(self, convolution: Convolution, copied: Collection[str] = ()) -> Node | None:
        """The same sum, of copies of the operands that need one, and of those that are named."""
        node, image, other, pixels, slides, channels, filters = convolution
        loads_image, loads_other = contiguous_axes(convolution, self.sample)
        taps = [slide.tap for slide in slides]
        if not loads_other or "other" in copied:
            other = self._copy(
                other, [*pixels, filters] if convolution.sums_pixels else [filters, *taps, channels]
            )
        if image := image if loads_image and "image" not in copied else self._image(convolution):
            return convolution.summed(
                node.bound if convolution.sums_pixels else [channels, *taps], image, other
            )
        return None

    def by_atoms(self, convolution: Convolution, copied: Collection[str] = ("image", "other")) -> Node | None:
        """The same, with zeros for more channels, so that every row of a box is a whole swizzle atom."""
        count, channels = known(convolution.channels.extent) or 0, convolution.channels
        line = LINE_BYTES // convolution.image.dtype.bytes
        atom = line // 2 if count > line // 2 else line // 4
        if convolution.sums_pixels or not convolution.slides or not count % atom or count <= line // 8:
            return None
        (image, longer), (other, _) = (
            lengthened(x, channels, count + -count % atom) for x in convolution[1:3]
        )
        return self.by_channels(convolution._replace(image=image, other=other, channels=longer), copied)

    def by_parts(self, convolution: Convolution) -> Node | None:
        """A weight's gradient in f32, from a high and a low bf16 part of each operand.

        The tensor cores cannot transpose tf32. Three of the four products of parts are more accurate than it.
        """
        node, image, other, pixels, _, _, filters = convolution
        part, number = Axis(INT, "part", index(2)), Axis(INT, "product", index(3))
        image, other = (
            substitute([x], dict.fromkeys(axes_among([own]), part))[0]
            for own, x in (in_parts(y, "part") for y in (image, other))
        )
        if not (image := self._image(convolution._replace(image=image))):
            return None
        (image,) = substitute([image], {part: floordiv(number, part.extent)})
        (other,) = substitute([self._copy(other, [*pixels, filters])], {part: mod(number, part.extent)})
        return reduce("add", [number, *node.bound], Times(node.dtype, "times", image, other))

    def _by_runs(self, operand: Node, inner: Sequence[Axis], width: int) -> tuple[Tensor, list[Axis]]:
        """A copy with one axis for the last two of `inner`, the last being lengthened; and its others."""
        *outer, along, channels = _arranged(operand, self.kernel, inner)
        padded, longer = lengthened(operand, channels, width)
        both = Axis(INT, channels.name, along.extent * width)
        (padded,) = substitute(
            [padded], dict(zip((along, longer), unflatten(both, [along.extent, longer.extent])))
        )
        return self.temporaries.tensor(padded, [*outer, both], self.kernel.op), outer

    def by_rows(self, convolution: Convolution, filled: bool = False) -> Node | None:
        """The same sum, with one axis for the taps along a row and their channels.

        If it is `filled`, taps with zero weights make that axis a whole swizzle atom. It then needs a repair.
        """
        node, image, other, pixels, slides, channels, filters = convolution
        run, count = VECTOR_BYTES // image.dtype.bytes, known(channels.extent)
        last = next((x for x in slides if x.pixel is pixels[-1] and x.dilation == 1), None)
        if not (last and count) or 2 * count * image.dtype.bytes > LINE_BYTES:
            return None
        needed = set() if convolution.sums_pixels else {last.tap, channels}
        if (
            not (found := _by_position(image, slides))
            or not other.axes >= needed
            or channels not in image.axes
        ):
            return None
        (unslid, positions, places), width = found, count + -count % run
        tap = last.tap
        if filled:
            width = count + -count % (run // gcd(run, last.stride))
            length = (known(tap.extent) or 0) * width
            whole = max(1 << (length - 1).bit_length(), 2 * run)
            if length in (0, whole) or whole % width or whole * image.dtype.bytes > LINE_BYTES:
                return None
            along = positions[last.pixel]
            unslid, positions[last.pixel] = lengthened(
                unslid, along, along.extent + whole // width - tap.extent
            )
            other, tap = (
                lengthened(other, tap, whole // width)
                if needed
                else (other, Axis(INT, tap.name, index(whole // width)))
            )
        row = Axis(INT, channels.name, tap.extent * width)
        tensor, outer = self._by_runs(unslid, [*(positions.get(x, x) for x in pixels), channels], width)
        image = read(tensor, [*(places.get(x, x) for x in outer), last.pixel * (last.stride * width) + row])
        taps = [slide.tap for slide in slides if slide is not last]
        if not convolution.sums_pixels:
            tensor, outer = self._by_runs(other, [filters, *taps, tap, channels], width)
            return convolution.summed([*taps, row], image, read(tensor, [*outer, row]))
        # A weight's gradient has the lengthened rows too, so it is stored, and the kernel reads that.
        if not contiguous_axes(convolution, self.sample)[1]:
            other = self._copy(other, [*pixels, filters])
        outer = [x for x in self.kernel.axes if x in node.axes and x not in (last.tap, channels)]
        total = convolution.summed(node.bound, image, other)
        tensor = self.temporaries.tensor(total, [*outer, row], self.kernel.op)
        return read(tensor, [*outer, last.tap * width + channels])


def repacked(
    kernel: Kernel,
    temporaries: Temporaries,
    target: Architecture,
    options: Options,
    sample: Sample,
    pads: bool,
) -> Iterator[Staged]:
    """The ways to give a kernel's convolutions better operands. Only with `pads` do any widen an image."""
    kernel = kernel if kernel.splits else share_rows(kernel)
    found, repacker = convolutions_in(kernel, target, options), _Repacker(kernel, temporaries, sample)
    operands = [operand for x in found for operand in (x.image, x.other)]
    if any(map(has_loop, operands)) or not all(x.tensors for x in operands):
        return

    def copies_in(values: Sequence[Node]) -> list[Tensor]:
        """The new tensors that some values read, each after those that it reads."""
        new = sorted({x for value in values for x in value.tensors} - kernel.inputs, key=lambda x: x.number)
        return [x for tensor in new if tensor.body for x in (*copies_in([tensor.body]), tensor)]

    weight_by_atoms = partial(repacker.by_atoms, copied=["other"])
    rewrites = [repacker.by_channels, *([repacker.by_atoms, repacker.by_rows] if pads else [weight_by_atoms])]
    sums_pixels, filling = any(x.sums_pixels for x in found), partial(repacker.by_rows, filled=True)
    rewrites += [filling] if pads and found and (sums_pixels or can_be_repaired(kernel)) else []
    for rewrite in [repacker.by_parts] if sums_pixels and found[0].image.dtype == F32 else rewrites:
        own = [(x, rewrite(x)) for x in map(_with_one_channel_axis, found)]
        if not any(new for _, new in own):
            continue
        sums: dict[Node, Node] = {x.node: new or repacker.by_channels(x) or x.node for x, new in own}
        last = kernel.with_values(replace(kernel.values, sums))
        if copies := copies_in(last.values):
            earlier = [split_axes(kernel.helper(x)) for x in copies]
            if rewrite is filling and not sums_pixels:
                last, mark = marking(last, found[0].filters, temporaries)
                yield Staged(earlier, last, _GROWTH, repair_of(kernel, mark))
            else:
                yield Staged(earlier, last, _GROWTH)
