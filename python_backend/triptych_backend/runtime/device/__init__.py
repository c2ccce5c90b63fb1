"""What the `torch` and `tensorrt` runtimes share. Imports torch."""
