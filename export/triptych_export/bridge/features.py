"""The frozen vision tower's output for every picture, computed once and kept on disk."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch

from triptych_backend.inputs.images import to_pixel_values
from triptych_export.image_files import read_image
from triptych_export.progress import track
from triptych_export.revisions import checkpoint_revision
from triptych_export.towers import VisionTower

_BATCH = 8


def fast_arithmetic() -> torch.autocast:
    """bf16 where the processor has it. Its rounding is far below the noise of training."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


def fingerprint(tower: VisionTower, pictures: Sequence[Path]) -> str:
    """Changes with the tower or any picture. Also finds a bad picture before the long work."""
    digest = hashlib.sha256(checkpoint_revision(tower.checkpoint).encode())
    for path in track(pictures, "Checking the pictures"):
        digest.update(read_image(path).tobytes())
    return digest.hexdigest()[:16]


def cached_features(
    tower: VisionTower, pictures: Sequence[Path], path: Path
) -> npt.NDArray[np.float16]:
    """[pictures, rows, width], mapped from `path`. An interrupted run goes on where it stopped."""
    shape = (len(pictures), *tower.network.module.patches.positions.shape[1:])
    picture_bytes = 2 * shape[1] * shape[2]
    with path.open("ab") as file:
        done = file.tell() // picture_bytes
        file.truncate(done * picture_bytes)
        if done < len(pictures):
            module = tower.network.load()
            for start in track(range(done, len(pictures), _BATCH), "Caching vision features"):
                batch = pictures[start : start + _BATCH]
                pixels = np.stack([to_pixel_values(read_image(p), tower.pixels) for p in batch])
                with torch.no_grad(), fast_arithmetic():
                    file.write(module(torch.from_numpy(pixels)).half().numpy().tobytes())
                file.flush()
    return np.memmap(path, np.float16, "r", shape=shape)
