"""A page as DeepEncoder V2 sees it: tiles, then a view of all of it. By transformers' rules."""

import numpy as np
import numpy.typing as npt
from PIL import Image

from triptych_contract.errors import InvalidRequest
from triptych_contract.pixels import Preprocessing, Tiling

Bytes = npt.NDArray[np.uint8]


def grid_for(width: int, height: int, tiling: Tiling) -> tuple[int, int]:
    """Columns and lines. Of grids equally near in shape, the largest that is half filled."""
    if max(width, height) <= tiling.tile_size:
        return 0, 0
    best, least_gap = (1, 1), float("inf")
    for count in range(tiling.least_tiles, tiling.most_tiles + 1):
        for columns in (n for n in range(1, count + 1) if count % n == 0):
            gap = abs(width / height - columns / (count // columns))
            half_filled = 2 * width * height > count * tiling.tile_size**2
            if gap < least_gap or (gap == least_gap and half_filled):
                best, least_gap = (columns, count // columns), gap
    return best


def to_page(image: Image.Image, preprocessing: Preprocessing, tiling: Tiling) -> Bytes:
    """An RGB image -> the bytes of `layout.PAGE`."""
    resample, side, tile = (
        Image.Resampling(preprocessing.resample),
        preprocessing.size,
        tiling.tile_size,
    )
    scale = side / max(image.size)
    width, height = (max(1, round(length * scale)) for length in image.size)
    view = Image.new("RGB", (side, side), tuple(tiling.background))
    view.paste(image.resize((width, height), resample), ((side - width) // 2, (side - height) // 2))
    parts = [np.asarray(view).ravel()]
    columns, lines = grid_for(*image.size, tiling)
    if columns:
        squashed = np.asarray(image.resize((columns * tile, lines * tile), resample))
        parts.insert(0, squashed.reshape(lines, tile, columns, -1).swapaxes(1, 2).ravel())
    return np.concatenate(parts)


def from_page(page: Bytes, preprocessing: Preprocessing, tiling: Tiling) -> tuple[Bytes, Bytes]:
    """Tiles [n, size, size, 3], and the view [1, size, size, 3]."""
    side, tile = preprocessing.size, tiling.tile_size
    count, rest = divmod(len(page) - 3 * side**2, 3 * tile**2)
    if rest or not 0 <= count <= tiling.most_tiles:
        raise InvalidRequest(f"page has {len(page)} bytes, which are not some tiles and a view")
    cut = count * 3 * tile**2
    return page[:cut].reshape(count, tile, tile, 3), page[cut:].reshape(1, side, side, 3)
