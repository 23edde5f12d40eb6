"""CPU semantics of every level, and the checker."""
