"""Pictures drawn by code, so that the package needs no photographs."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_SIDE = 448
_MIDDLE = _SIDE // 2


def _backdrop(top: tuple[int, int, int], bottom: tuple[int, int, int], seed: int) -> Image.Image:
    """A gradient with grain, which exercises a network more like a photograph than flat colour."""
    mix = np.linspace(0, 1, _SIDE)[:, None, None]
    grain = np.random.default_rng(seed).normal(0, 14, (_SIDE, _SIDE, 3))
    pixels = (np.array(top) * (1 - mix) + np.array(bottom) * mix + grain).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8)).filter(ImageFilter.GaussianBlur(1))


def _around(x: float, y: float, radius: float, turns: float) -> tuple[float, float]:
    return x + radius * math.cos(math.tau * turns), y + radius * math.sin(math.tau * turns)


def stop_sign() -> Image.Image:
    image = _backdrop((110, 165, 230), (200, 220, 200), seed=1)
    draw = ImageDraw.Draw(image)
    draw.rectangle((_MIDDLE - 10, 300, _MIDDLE + 10, _SIDE), "#777b80")
    draw.regular_polygon((_MIDDLE, 190, 172), 8, fill="white")
    draw.regular_polygon((_MIDDLE, 190, 160), 8, fill="#c8141e")
    font = ImageFont.load_default(104)
    draw.text((_MIDDLE, 190), "STOP", "white", font, anchor="mm", stroke_width=3)
    return image


def yin_yang() -> Image.Image:
    image = _backdrop((235, 230, 220), (205, 200, 190), seed=2)
    draw = ImageDraw.Draw(image)
    draw.circle((_MIDDLE, _MIDDLE), 180, "white")
    draw.pieslice((_MIDDLE - 180, _MIDDLE - 180, _MIDDLE + 180, _MIDDLE + 180), -90, 90, "black")
    for y, colour, other in ((_MIDDLE - 90, "white", "black"), (_MIDDLE + 90, "black", "white")):
        draw.circle((_MIDDLE, y), 90, colour)
        draw.circle((_MIDDLE, y), 26, other)
    draw.circle((_MIDDLE, _MIDDLE), 182, outline="black", width=5)
    return image


def sunflower() -> Image.Image:
    image = _backdrop((90, 150, 225), (70, 130, 60), seed=3)
    draw = ImageDraw.Draw(image)
    draw.line((_MIDDLE, 200, _MIDDLE + 14, _SIDE), "#2f6b22", 16)
    for petal in range(26):
        outline = ((60, 0), (115, -0.024), (175, 0), (115, 0.024))
        points = [_around(_MIDDLE, 200, radius, petal / 26 + aside) for radius, aside in outline]
        draw.polygon(points, "#f7c514", "#d99a06")
    draw.circle((_MIDDLE, 200), 78, "#3d2410")
    for seed in range(300):
        draw.circle(_around(_MIDDLE, 200, 4.3 * math.sqrt(seed), seed * 0.382), 2, "#8a5a1e")
    return image


def umbrella() -> Image.Image:
    image = _backdrop((200, 205, 215), (150, 155, 165), seed=4)
    draw = ImageDraw.Draw(image)
    draw.line((_MIDDLE, 45, _MIDDLE, 380), "#222222", 8)
    draw.arc((_MIDDLE - 56, 350, _MIDDLE + 4, 410), 0, 180, "#222222", 8)
    for reach, colour in ((190, "#1d4fa8"), (120, "#e8e8e8"), (45, "#1d4fa8")):
        draw.pieslice((_MIDDLE - reach, 65, _MIDDLE + reach, 365), 180, 360, colour)
    return image


def _clutter(seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    image = _backdrop((40 * seed % 256, 140, 180), (120, 60 * seed % 256, 70), seed)
    draw = ImageDraw.Draw(image)
    for _ in range(8 * 3**seed):
        x, y, red, green, blue = random.integers(0, [_SIDE, _SIDE, 256, 256, 256]).tolist()
        radius = random.uniform(8, 160 / (1 + seed))
        corners = int(random.integers(3, 9))
        draw.regular_polygon((x, y, radius), corners, x, (red, green, blue))
    return image.filter(ImageFilter.GaussianBlur(seed % 2))


JUDGED: tuple[Callable[[], Image.Image], ...] = (stop_sign, yin_yang, sunflower, umbrella)


def side_by_side() -> Image.Image:
    """The judged drawings in a row."""
    row = Image.new("RGB", (len(JUDGED) * _SIDE, _SIDE))
    for index, draw in enumerate(JUDGED):
        row.paste(draw(), (index * _SIDE, 0))
    return row


def varied() -> list[Image.Image]:
    """The judged drawings, and a wide and a tall part of each, which a model is less sure of."""
    pictures = []
    for draw in JUDGED:
        whole = draw()
        pictures += [whole, whole.crop((0, 30, 400, 250)), whole.crop((170, 60, 400, _SIDE))]
    return pictures


def enlarged(draw: Callable[[], Image.Image], shorter_side: int) -> Image.Image:
    """As a camera's picture: of 4 by 3, with grain in every pixel."""
    size = (shorter_side * 4 // 3, shorter_side)
    pixels = np.asarray(draw().resize(size, Image.Resampling.NEAREST), np.int16)
    grain = np.random.default_rng(0).integers(-12, 13, pixels.shape, np.int16)
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def calibration_pictures() -> list[Image.Image]:
    return [_clutter(seed) for seed in range(4)]
