"""Building TensorRT engines from ONNX files, and running those files where there is no GPU."""
