"""From upstream ops to a plan of formulas.

| Module | Holds |
| --- | --- |
| `tracer` | the walk's state: values, memory, and what is required of the arguments |
| `function` | the entry point, and the table of ops |
| `scalars`, `bodies` | `arith` and `math`; the regions that compute one element |
| `structured`, `composites` | linalg's loop nests; softmax, attention and scans |
| `shaped`, `control` | `tensor` and `memref` ops; loops and branches over whole tensors |
| `scatter`, `in_place`, `through_views` | updates, and when they can be written in place |
"""

from .function import trace

__all__ = ["trace"]
