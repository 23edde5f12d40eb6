"""A simulator of PTX text: it runs exactly what is printed, under the checker.

`syntax` parses, `decoding` turns each statement into a function of a warp's `state`, and `execution` runs
those with divergence. The other modules hold the semantics of a family of instructions each. None of it
imports the compiler's layouts or its instruction table, so that a mistake there cannot cancel out here.
"""

from .launching import launch

__all__ = ["launch"]
