"""What each Triton model does, on plain NumPy arrays."""
