"""The `torch` and `tensorrt` runtimes, which share all but the networks. Imports torch."""
