"""Attention over a paged cache: in plain torch, which is the oracle, and as kernels for a GPU."""
