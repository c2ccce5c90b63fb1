"""The Triptych client. Importing it loads neither torch nor transformers."""

from triptych.client import Client
from triptych.results import Encoding, Generation
from triptych_contract.errors import (
    InternalError,
    InvalidRequest,
    Overloaded,
    RequestError,
    TriptychError,
)

__all__ = [
    "Client",
    "Encoding",
    "Generation",
    "InternalError",
    "InvalidRequest",
    "Overloaded",
    "RequestError",
    "TriptychError",
]
