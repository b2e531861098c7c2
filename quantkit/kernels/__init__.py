"""Triton kernels: the loops, one decoder a format, and the layout that they read."""
