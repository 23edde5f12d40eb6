"""The entry points. Each front end writes IR, and the modules beside them make a `Program` of that.

| Module | Holds |
| --- | --- |
| `sources`, `compile` | `wl.compile` and `wl.load` |
| `graph_builder` | `wl.trace`, which writes NumPy's functions as `graph` IR |
| `torch_backend`, `model` | `torch.compile` and exported models, which are written with the graph builder |
| `language`, `inlined_graph` | `@wl.kernel`, which writes `tile` IR; a graph inside a kernel's host plan |
| `triton_backend` | Triton's kernels, which also become `tile` IR |
| `levels`, `variants`, `cached` | a program's IR at each level; its kernels, compiled as they are needed |
| `parallel`, `progress` | compiling in several processes, and showing how far that has got |
| `program` | the compiled program |
| `autotune`, `tuning` | choosing among programs by timing them |
| `capture`, `outline`, `torch_op`, `autograd` | a kernel's call as one op of PyTorch's graphs and autograd |
"""
