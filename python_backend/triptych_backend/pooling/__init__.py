"""From hidden states to vectors, classes and scores, in fp32 NumPy."""
