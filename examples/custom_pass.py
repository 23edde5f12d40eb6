"""Adds a pass of your own to the pipeline: f16 results that saturate instead of overflowing.

python examples/custom_pass.py
"""

import numpy as np
from xdsl.dialects.builtin import f16, f32
from xdsl.passes import ModulePass, PassPipeline

import warploom as wl
from warploom.dialects import tile
from warploom.dialects.builder import Builder
from warploom.dialects.registry import context
from warploom.lowering.pipelines import pipeline
from warploom.passes.options import Options

LARGEST_F16 = 65504.0


class SaturateF16(ModulePass):
    """Clamps each f32 tile to f16's range before it is converted."""

    name = "saturate-f16"

    def apply(self, ctx, op):
        for convert in [nested for nested in op.walk() if isinstance(nested, tile.ConvertOp)]:
            if (tile.element_of(convert.source.type), tile.element_of(convert.result.type)) == (f32, f16):
                build = Builder.before(convert)  # New ops take the conversion's source line.
                below = build.apply("min", convert.source, LARGEST_F16)
                convert.operands[0] = build.apply("max", below, -LARGEST_F16)


def compile_saturating(module):
    """Lower to the tile level, run the pass there, and let `wl.compile` do the rest."""
    passes = [*pipeline("tile", Options()), SaturateF16()]
    PassPipeline(tuple(passes)).apply(context(), module)
    return wl.compile(module)


def main():
    a = np.full((64, 64), 100, np.float16)
    plain = wl.compile(wl.trace(np.matmul, a, a))
    saturating = compile_saturating(wl.trace(np.matmul, a, a))
    print("without the pass:", plain(a, a).max())
    print("with the pass:", float(saturating(a, a).max()))


if __name__ == "__main__":
    main()
