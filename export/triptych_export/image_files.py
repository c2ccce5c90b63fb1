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


def list_images(folder: Path) -> list[Path]:
    """The pictures in a folder and below it. Hidden files are a file manager's, not pictures."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in images.FORMATS}
    found = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and path.is_file()
    )
    if not found:
        raise TriptychError(f"there are no pictures in {folder}")
    return found
