"""The Triptych client. Importing it loads neither torch nor transformers."""

from triptych.client import Client
from triptych.results import Classification, Encoding, Generation, Ranked
from triptych_contract.errors import (
    InternalError,
    InvalidRequest,
    Overloaded,
    RequestError,
    TriptychError,
)

__all__ = [
    "Classification",
    "Client",
    "Encoding",
    "Generation",
    "InternalError",
    "InvalidRequest",
    "Overloaded",
    "Ranked",
    "RequestError",
    "TriptychError",
]
