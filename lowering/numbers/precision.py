"""How much precision the users of a float result can observe. A routine need be no more accurate."""

from enum import IntEnum

from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import constant_of
from .elements import is_narrow

_MAX_DEPTH = 8  # Users are walked as a tree, which shared ones would make exponential.
_SCALING = ("mul", "div", "neg", "abs", "select", "min", "max", "minnum", "maxnum")
_ACTIVATIONS = ("exp", "exp2", "exp2_ftz", "erf")
_ABSORBING = 2.0**-100  # A number this large is not changed by adding a subnormal one.


class Precision(IntEnum):
    ROUNDED = 0
    """The result is only scaled, and then rounded to 16 bits or fewer."""
    APPROXIMATE = 1
    """The result is only scaled, and then passed to a function that is itself approximate."""
    NORMAL = 2
    """The result is only added to constants, so a subnormal value may be flushed to zero."""
    FULL = 3


def _asked_by(user: Operation, depth: int) -> Precision:
    function = tile.function_of(user)
    if function == "convert":
        return Precision.ROUNDED if is_narrow(tile.dtype_of(user.results[0].type)) else Precision.FULL
    if function in _SCALING or isinstance(user, tile.REARRANGEMENTS):
        needed = precision_of(user.results[0], depth - 1)
        return Precision.FULL if needed is Precision.NORMAL else needed
    if function == "tanh":  # It never magnifies a relative error.
        return min(precision_of(user.results[0], depth - 1), Precision.APPROXIMATE)
    return Precision.APPROXIMATE if function in _ACTIVATIONS else Precision.FULL


def _absorbs(user: Operation) -> bool:
    sizes = (abs(constant_of(operand) or 0) for operand in user.operands)
    return tile.function_of(user) in ("add", "sub") and any(size >= _ABSORBING for size in sizes)


def precision_of(value: SSAValue, depth: int = _MAX_DEPTH) -> Precision:
    dtype, users = tile.dtype_of(value.type), [use.operation for use in value.uses]
    if not depth or not dtype.is_float:
        return Precision.FULL
    if all(map(_absorbs, users)) and not is_narrow(dtype):
        return Precision.NORMAL
    return Precision.ROUNDED if is_narrow(dtype) else max(_asked_by(user, depth) for user in users)
