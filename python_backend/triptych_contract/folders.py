"""Where Triptych keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRIPTYCH_CACHE") or home / "triptych")
