"""Starting and watching NVIDIA's `tritonserver`."""
