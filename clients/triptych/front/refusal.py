"""The front's own answers."""


class Refusal(Exception):
    """A request that does not go on to Triton, with the HTTP status that says so."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message


def invalid(message: str) -> Refusal:
    return Refusal(400, f"invalid: {message}")


def too_large(max_bytes: int) -> Refusal:
    return Refusal(413, f"invalid: a body may have {max_bytes} bytes, by max_request_bytes")
