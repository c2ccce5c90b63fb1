"""The `tensorrt` runtime: engines, with their buffers and cache held by torch."""
