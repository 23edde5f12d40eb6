"""The version number, which is also recorded in saved programs."""

__version__ = "0.1.0"
