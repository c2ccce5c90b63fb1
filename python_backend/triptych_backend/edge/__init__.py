"""The only code that touches Triton's Python API."""
