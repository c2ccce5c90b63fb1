"""From a network to an ONNX graph for a runtime."""
