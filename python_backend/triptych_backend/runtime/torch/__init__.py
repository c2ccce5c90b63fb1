"""The `torch` runtime: the modules of `triptych_models`, on a GPU or the CPU."""
