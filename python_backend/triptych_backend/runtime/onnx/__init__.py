"""The `onnxruntime` runtime, which is the CPU's tuned path. It needs no torch."""
