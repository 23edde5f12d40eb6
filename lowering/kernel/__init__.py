"""Lowering the body of one launch: the state of the walk, and a rule for each op, a file for each family."""
