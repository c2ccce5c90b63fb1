"""Kernels in the Triton language for what lies between a decoder's matrix products."""
