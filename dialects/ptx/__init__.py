"""The `ptx` dialect: what each thread runs, one op for each instruction, in SSA form.

Control flow stays structured (`scf`) until it is printed, and registers get their names only then.
"""

from xdsl.ir import Dialect

from .instruction_op import InstructionOp, LiteralsAttr
from .ops import KernelOp, LaunchOp, PrintOp, Span, WaitOp

__all__ = ["PTX", "InstructionOp", "KernelOp", "LaunchOp", "PrintOp", "Span", "WaitOp"]

PTX = Dialect("ptx", [KernelOp, LaunchOp, InstructionOp, WaitOp, PrintOp], [LiteralsAttr])
