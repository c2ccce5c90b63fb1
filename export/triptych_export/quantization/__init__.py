"""Weights in int8: calibration, arithmetic, and the kernels that pay on a processor."""
