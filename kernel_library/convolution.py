"""`conv2d`, which checks its arguments and leaves the rest to the graph compiler.

Convolutions therefore have one set of schedules, whether they come from here, from PyTorch or from MLIR.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..frontend.graph_builder.convolutions import Geometry, convolution
from ..frontend.graph_builder.tensor import size_of
from ..frontend.inlined_graph import run_graph
from ..hardware.dtypes import DTYPES
from ..runtime.arrays import Array
from ..runtime.memo import Recent
from .dense_matmul import accumulator_dtype, operand_dtype, result_dtype
from .dispatch import KernelChoice, LibraryFunction, array, check_tile, given, target

Pair = tuple[int, int]
Shape = tuple[int | None, ...]
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 1, 2, 3)
EXACT_SHAPES = 4  # A layer is compiled for this many shapes of `x`, and then once for all the others.
_SEEN = Recent[list[Shape]]()


def conv2d_formula(x: Any, weight: Any, bias: Any = None, *, orders: Any, steps: Any, groups: int) -> Any:
    """The operands have their axes in these `orders`, and the result is channels-last."""
    x, weight = (each.transpose([*map(order.index, range(4))]) for each, order in zip((x, weight), orders))
    extents = [size_of(n) for n in _result_size(x.shape[2:], weight.shape[2:], *steps)]
    total = convolution(x, weight, extents, list(map(Geometry, *steps)), groups).transpose(CHANNELS_LAST)
    return total if bias is None else total + bias.astype(total.dtype)


@wl.kernel
def convolve(
    x: Any,
    weight: Any,
    bias: Any,
    GROUPS: wl.Const,
    STEPS: wl.Const,
    ORDERS: wl.Const,
    SHAPES: wl.Const,
    DTYPE: wl.Const,
    OPTIONS: wl.Const,
) -> Any:
    """`SHAPES` has pairs of shapes for `x` and `weight`, where None is any extent. The first to fit runs."""
    (images, channels, *size), (outputs, own, *taps) = x.shape, weight.shape
    assert own * GROUPS == channels, "`x` must have as many channels as `weight`, for each group"
    assert outputs % GROUPS == 0, "the groups must have equally many filters"
    if bias is not None:
        assert bias.shape[0] == outputs, "`bias` must have one element for each filter"
    extents = _result_size(size, taps, *STEPS)
    assert min(*taps, *extents) > 0, "the filter must not be empty, nor larger than the padded image"
    y = wl.empty((images, *extents, outputs), DTYPE)
    formula = partial(conv2d_formula, orders=ORDERS, steps=STEPS, groups=GROUPS)

    def run(shapes: Any) -> None:
        arrays = [x.transpose(ORDERS[0]), weight.transpose(ORDERS[1])]
        known = [[shape[axis] for axis in order] for shape, order in zip(shapes, ORDERS)]
        run_graph(formula, arrays + [bias] * (bias is not None), [*known, shapes[1][:1]], y, OPTIONS)

    pairs = zip([*x.shape, *weight.shape], [*SHAPES[0][0], *SHAPES[0][1]])
    fits = sum(abs(extent - known) for extent, known in pairs if known is not None) == 0
    if len(SHAPES) == 1:
        assert fits, "the arrays must have the shapes that this call was compiled for"
    if len(SHAPES) == 1 or fits:
        run(SHAPES[0])
    else:
        run(SHAPES[-1])
    return y.transpose(0, 3, 1, 2)


def _result_size(size: Any, taps: Any, stride: Pair, padding: Pair, dilation: Pair) -> list[Any]:
    return [
        (extent + 2 * pad - gap * (count - 1) - 1) // step + 1
        for extent, count, step, pad, gap in zip(size, taps, stride, padding, dilation)
    ]


def _pair(value: Any, name: str, least: int) -> Pair:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(x, Integral) and int(x) >= least for x in pair):
        raise ArgumentError(f"`{name}` is {value!r}; give one or two whole numbers of at least {least}")
    return int(pair[0]), int(pair[1])


def _order(x: Array) -> tuple[int, ...]:
    return CHANNELS_LAST if x.strides[1] == 1 else CHANNELS_FIRST


def _shape_to_compile(layer: Hashable, shape: Shape) -> Shape:
    """Once a layer has had many shapes, the extents that have varied are left open."""
    seen = _SEEN.get(layer) or _SEEN.keep(layer, [shape])
    if shape not in seen and len(seen) < EXACT_SHAPES:
        seen.append(shape)
    return shape if shape in seen else tuple(x[0] if len(set(x)) == 1 else None for x in zip(shape, *seen))


def _check_shapes(images: tuple[int, ...], filters: tuple[int, ...], groups: Any) -> None:
    if not isinstance(groups, Integral) or int(groups) < 1:
        raise ArgumentError(f"`groups` is {groups!r}; give a whole number of at least 1")
    if (len(images), len(filters)) != (4, 4) or images[1] != filters[1] * groups or filters[0] % groups:
        wanted = (
            "[O, C, R, S]"
            if groups == 1
            else f"[O, C / {groups}, R, S], where {groups} groups divide C and O"
        )
        raise ArgumentError(
            f"cannot convolve the shapes {images} and {filters}; they must be [N, C, H, W] and {wanted}"
        )


@LibraryFunction
def conv2d(
    x: Any,
    weight: Any,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    out_dtype: Any = None,
    tf32: bool = False,
    tile: tuple[int, int, int] | None = None,
    *,
    bias: Any = None,
    groups: int = 1,
) -> KernelChoice:
    """Convolve `x` of shape [N, C, H, W] with `weight` of shape [O, C / groups, R, S], as PyTorch does.

    `bias` has the shape [O]. The result has the shape [N, O, H', W'], and is channels-last in memory.
    `out_dtype`, `tf32` and `tile` are as for `matmul`.
    """
    check_tile(tile)
    images, filters = array(x, "x"), array(weight, "weight")
    dtype = operand_dtype(images, filters, ("x", "weight"))
    _check_shapes(images.shape, filters.shape, groups)
    if bias is not None and (shape := array(bias, "bias").shape) != filters.shape[:1]:
        raise ArgumentError(
            f"`bias` has the shape {shape}; give one element for each of {filters.shape[0]} filters"
        )
    if bias is not None and DTYPES[array(bias, "bias").format].is_float > DTYPES[images.format].is_float:
        raise ArgumentError("`bias` holds floats, and `x` integers; convert `bias` to int32")
    steps = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1)
    extents = (images.shape[0], *_result_size(images.shape[2:], filters.shape[2:], *steps))
    if min(*filters.shape[2:], *extents[1:]) < 1:
        raise ArgumentError(
            f"a filter of {filters.shape[2:]} with dilation {steps[2]} is empty, or does not fit an image of "
            f"{images.shape[2:]} with padding {steps[1]}; pad more, or use another filter"
        )
    layer = filters.shape, images.format, steps, groups
    constants = {
        "GROUPS": int(groups),
        "STEPS": steps,
        "ORDERS": (_order(images), _order(filters)),
        "SHAPES": ((_shape_to_compile(layer, images.shape), filters.shape),),
        "DTYPE": result_dtype(out_dtype, accumulator_dtype(dtype)),
        "OPTIONS": replace(given(), arch=target().name, tf32=tf32, tile=tile),
    }
    for_any = {"SHAPES": ((images.shape, filters.shape), ((None,) * 4,) * 2)}
    return KernelChoice(convolve, {"x": x, "weight": weight, "bias": bias, "tf32": tf32} | constants, for_any)
