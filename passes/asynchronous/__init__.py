"""Passes that make a block asynchronous: its schedule, roles, channels, barriers and shared memory."""
