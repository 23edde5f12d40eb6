"""The folder in which Python finds `warploom.kernels`.

The repository's root is the package. A file or folder named `kernels` there would hide Hugging Face's package
of that name from any Python started in the root, so `warploom` adds this folder to its `__path__` instead.
"""
