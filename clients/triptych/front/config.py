"""What the supervisor tells the front."""

from dataclasses import dataclass
from pathlib import Path

from triptych.servers.access import Access
from triptych.servers.ports import Ports


@dataclass(frozen=True)
class FrontConfig:
    """`triton` and `secret` are Triton's private ports, and what they ask for."""

    triton: Ports
    secret: str
    access: Access
    shared_memory: bool
    max_body_bytes: int
    max_held_bytes: int
    hang_ups: Path
