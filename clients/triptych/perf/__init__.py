"""Load-testing an export with NVIDIA's perf_analyzer."""
