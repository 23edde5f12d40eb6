"""Analyses that several passes share. They inspect the IR and, but for `masks`, never change it."""
