"""What a stage does to its own process."""

import os
import threading
import time
from pathlib import Path

from triptych_backend.runtime.protocol import device_lost
from triptych_contract.placement import gpus_for
from triptych_contract.settings import Settings

_LAST_ANSWERS_S = 1
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def take_gpus(settings: Settings, role: str, instance: int) -> None:
    """Must come before CUDA starts, which then knows of no others."""
    every = map(str, range(len(list(Path("/dev").glob("nvidia[0-9]*")))))
    visible = [one for one in os.environ.get(_VISIBLE, ",".join(every)).split(",") if one]
    if gpus := gpus_for(settings, role, instance, visible):
        os.environ[_VISIBLE] = ",".join(gpus)


def exit_when_the_device_is_lost() -> None:
    """Triton would stay ready with a stage that can only fail. `serve` restarts one that exits."""

    def wait() -> None:
        device_lost.wait()
        time.sleep(_LAST_ANSWERS_S)
        os._exit(1)

    threading.Thread(target=wait, name="device", daemon=True).start()
