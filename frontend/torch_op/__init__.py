"""A kernel's call as one opaque op in a graph that `torch.compile`, `make_fx` or `torch.export` captures.

| Module | Holds |
| --- | --- |
| `calls` | splits a call into its constant part and the values that the graph supplies |
| `dynamo` | reads such a call out of TorchDynamo's symbolic state |
| `ops` | the op: its schema, and its real and fake implementations |
| `shapes` | the results' symbolic shapes, from the host plan |
"""

from .dynamo import call, call_eagerly

__all__ = ["call", "call_eagerly"]
