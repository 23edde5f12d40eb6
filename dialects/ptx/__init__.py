"""The `ptx` dialect: what each thread runs, one op for each instruction, in SSA form.

Control flow stays structured (`scf`) until the PTX is printed, and registers are named only then. The
examples use these values:

    %view: !tile.view<?xf32>, %count: index, %size: index, %x: i32, %address: i64, %inside: i1,
    %barrier: i32, %parity: i32, %word: i64, %row: i64, %value: i64
"""

from xdsl.ir import Dialect

from .instruction_op import InstructionOp, LiteralsAttr
from .ops import KernelOp, LaunchOp, NamedRange, PrintOp, WaitOp

__all__ = ["PTX", "InstructionOp", "KernelOp", "LaunchOp", "NamedRange", "PrintOp", "WaitOp"]

PTX = Dialect("ptx", [KernelOp, LaunchOp, InstructionOp, WaitOp, PrintOp], [LiteralsAttr])
