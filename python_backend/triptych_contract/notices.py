"""The lines of a stage's log that are for whoever started the server.

Triton's own log is noisy while it starts, and is not shown then. These lines are.
"""

import logging

NOTICE = "triptych: "


def log_as_notices() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{NOTICE}%(message)s"))
    logger = logging.getLogger("triptych_backend")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
