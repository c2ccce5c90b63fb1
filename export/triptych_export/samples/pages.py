"""Pages of the project's own prose, drawn by code."""

import textwrap

from PIL import Image, ImageDraw, ImageFont

from triptych_export import samples
from triptych_export.samples import drawings

_LINES = 40


def page(size: tuple[int, int], text: str, figure: Image.Image) -> Image.Image:
    image = Image.new("RGB", size, "white")
    width, height = size
    letter = max(4, height // _LINES)
    side = max(1, min(size) // 3)
    lines = textwrap.wrap(text[: _LINES * width], max(1, 2 * width // letter))[:_LINES]
    font = ImageFont.load_default(letter * 0.8)
    ImageDraw.Draw(image).multiline_text((letter, letter), "\n".join(lines), "black", font)
    image.paste(figure.resize((side, side)), (width - side - letter, height - side - letter))
    return image


def judged_pages(tile_size: int) -> list[Image.Image]:
    """One with no tiles, and a wide one with two."""
    text = samples.prose()
    return [
        page((tile_size * 2 // 3, tile_size), text, drawings.stop_sign()),
        page((2 * tile_size, tile_size), text[len(text) // 2 :], drawings.sunflower()),
    ]


def calibration_page() -> Image.Image:
    return page((1024, 1024), samples.calibration_text(), drawings.calibration_pictures()[1])
