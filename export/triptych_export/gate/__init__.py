"""The fidelity gate: exported graphs, run by the real runtime, against transformers in fp32."""
