"""What runs inside Triton. Imports point one way: edge, stages, engine, runtime."""

import os

# Each of these is read when its library is imported, which every module here does after this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
