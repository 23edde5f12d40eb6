"""A simulator of PTX text: it runs exactly what is printed, under the checker.

`syntax` parses the text, `decoding` turns each statement into a function of a warp's `state`, and `execution`
runs those functions and handles divergence. Each of the other modules holds the semantics of one family of
instructions. None of them imports the compiler's layouts or its instruction table, so that a mistake there
cannot cancel out here.
"""

from .launching import launch

__all__ = ["launch"]
