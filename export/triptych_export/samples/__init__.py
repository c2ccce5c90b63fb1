"""What the gate, calibration and the demo run on: prose and pictures made for this project."""

import re
from pathlib import Path


def prose() -> str:
    """The text that the gate judges."""
    return Path(__file__).with_name("prose.txt").read_text("utf-8")


def calibration_text() -> str:
    """The text that int8 is tuned on. It shares nothing with `prose`."""
    return Path(__file__).with_name("calibration.txt").read_text("utf-8")


def sentences(text: str) -> list[str]:
    return [one.strip() for one in re.split(r"(?<=[.?!])\s+|\n", text) if one.strip()]
