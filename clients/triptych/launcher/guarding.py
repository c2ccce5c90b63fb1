"""What Triton itself is told to refuse."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from triptych.servers.access import Access
from triptych.transport.connection import GRPC_KEY_NAME

_FOR_CALLERS = ("metadata", "inference", "model-config", "statistics")
_NEVER_OPEN = ("trace", "logging")
_SHARED_MEMORY, _REPOSITORY = "shared-memory", "model-repository"


@dataclass(frozen=True)
class Policy:
    """Who may call a server, and which of the routes that are closed by default it opens."""

    access: Access = field(default_factory=Access)
    shared_memory: bool = False
    reloads: bool = False

    def flags(self, secret: str) -> list[str]:
        """Triton's HTTP port answers only the front and the supervisor, which have `secret`.

        Its gRPC port is the public one, and there a route is closed by asking for that secret.
        """
        opened = list(_FOR_CALLERS)
        closed = list(_NEVER_OPEN)
        (opened if self.shared_memory else closed).append(_SHARED_MEMORY)
        # The group has the index too. Unless it may reload, Triton refuses the rest by itself.
        (closed if self.reloads else opened).append(_REPOSITORY)
        flags = [
            f"--http-restricted-api={','.join(opened + closed)}:authorization={secret}",
            f"--grpc-restricted-protocol={','.join(closed)}:closed={secret}",
        ]
        if key := self.access.key:
            flags.append(f"--grpc-restricted-protocol={','.join(opened)}:{GRPC_KEY_NAME}={key}")
        if self.reloads:
            flags += ["--model-control-mode=explicit", "--load-model=*"]
        return flags


def hide_secrets(pid: int, flags: Iterable[str]) -> None:
    """Blanks the secrets in a child's command line, once it has read them.

    Triton takes them nowhere else, and any user of the machine can list command lines. A kernel
    may forbid writing to another process, and then they stay.
    """
    with suppress(OSError), open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        arguments_at = int(fields[45])  # proc(5) calls it arg_start.
        command_line = Path(f"/proc/{pid}/cmdline").read_bytes()
        for flag in flags:
            flag_at = command_line.find(flag.encode())
            if "-restricted-" in flag and flag_at >= 0:
                secret = flag.split("=", 2)[2]
                memory.seek(arguments_at + flag_at + len(flag) - len(secret))
                memory.write(b"*" * len(secret))
