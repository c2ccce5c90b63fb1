"""Where a server is, and what its failures mean."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from triptych_contract.errors import (
    RAN_OUT,
    InternalError,
    InvalidRequest,
    TriptychError,
    from_wire,
)
from triptych_contract.identity import ANOTHER_EXPORT

File: TypeAlias = "str | os.PathLike[str] | None"
# Triton's own refusals carry no code on a stream, and none of our words.
_TRITON_REFUSALS = ("unexpected", "Unexpected")


class Unreachable(TriptychError):
    """No server answered, or it went away."""


class TimedOut(TriptychError):
    pass


class UnknownModel(InvalidRequest):
    pass


class ExportChanged(InvalidRequest):
    """The request named an `export_id`, and another export has the model's name now."""


@dataclass(frozen=True)
class Tls:
    """PEM files: who may sign the server's certificate, and for mutual TLS our own with its key."""

    ca_file: File = None
    cert_file: File = None
    key_file: File = None


@dataclass(frozen=True)
class Connection:
    url: str
    timeout_s: float | None
    tls: Tls | None
    headers: Mapping[str, str]

    @property
    def over_http(self) -> bool:
        return self.url.lower().startswith(("http://", "https://"))

    @property
    def is_local(self) -> bool:
        """So that no proxy of the environment is used."""
        host = self.url.split("://")[-1]
        return host.startswith(("localhost:", "127.", "[::1]:"))

    def unreachable(self, reason: object) -> Unreachable:
        return Unreachable(
            f"no server answers at {self.url}; is `triptych serve` running, and is that its "
            f"{'HTTP' if self.over_http else 'gRPC'} port? ({reason})"
        )

    def timed_out(self) -> TimedOut:
        return TimedOut(f"there was no answer within {self.timeout_s} s")


def explain(message: str, callers_fault: bool = False) -> TriptychError:
    if message.startswith("Request for unknown model"):
        return UnknownModel(message)
    if ours := from_wire(message):
        if str(ours).startswith(ANOTHER_EXPORT):
            return ExportChanged(str(ours))
        return TimedOut(RAN_OUT) if str(ours) == RAN_OUT else ours  # Which is not retried.
    if callers_fault or any(word in message for word in _TRITON_REFUSALS):
        return InvalidRequest(message)
    return InternalError(message)
