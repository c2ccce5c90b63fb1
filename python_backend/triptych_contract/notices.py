"""The lines of a stage's log that are for whoever started the server.

Triton's own log is noisy while it starts, and is not shown then. These lines are.
"""

import logging

NOTICE = "triptych: "
# A notice that begins so is for `serve` itself. An export's name and a device's follow.
DEVICE = "device of "


def log_as_notices() -> None:
    """The libraries' warnings too, such as torch's about a driver that is too old."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{NOTICE}%(message)s"))
    logging.captureWarnings(True)
    for name in ("triptych_backend", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
