"""The ways in: `wl.compile`, the tile language and the graph builder."""
