"""Reading pictures from disk by the same rules as the server."""

from pathlib import Path

from PIL import Image

from triptych_backend.inputs import images
from triptych_contract.errors import TriptychError
from triptych_contract.settings import Settings


def read_image(path: Path) -> Image.Image:
    try:
        return images.decode(path.read_bytes(), Settings().limits.max_image_pixels, str(path))
    except OSError as error:
        raise TriptychError(f"cannot read {path}: {error.strerror}") from error
