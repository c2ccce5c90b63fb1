"""Kernels in the Triton language for what lies between and after a decoder's matrix products."""
