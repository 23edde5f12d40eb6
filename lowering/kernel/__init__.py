"""Lowers the body of one launch. `walk` holds the state, and each family of ops has a file of rules."""
