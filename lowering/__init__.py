"""Lowering from the `async` level to PTX text, and the named pass pipelines.

| Module | Holds |
| --- | --- |
| `pipelines` | the passes that take a module from any level to any lower one |
| `deduplicate`, `separate` | lowering each distinct kernel once: within its module, or in one of its own |
| `frames` | room on Python's stack, without which the same work can take twice as long |
| `to_ptx`, `kernel`, `numbers` | the pass `async-to-ptx`; its rules for ops; the arithmetic of one element |
| `emitter`, `statements` | writing a kernel's statements, with values reused; those as `ptx` ops |
| `registers`, `versions`, `printer` | from statements to text |
"""
