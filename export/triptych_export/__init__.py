"""Checkpoint -> ONNX graphs -> Triton repository; the fidelity gate; bridge training."""

import os
from pathlib import Path

STARTER = "starter"
STARTER_FOLDER = Path(__file__).with_name(STARTER)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
