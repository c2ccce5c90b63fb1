"""`triptych rank`: a share of another host's language model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def rank(
    repository: Annotated[Path, Argument(metavar="REPO", help="A copy of the server's.")],
    name: Annotated[str, Argument(help="The export.")],
    leader: Annotated[str, Option(metavar="HOST:RANK_PORT", help="The server.")],
) -> None:
    """Hold a share of another host's language model. Put `torchrun --nproc-per-node N -m` first.

    Example: triptych rank models gpt2 --leader gpu-box:29400
    """
    from triptych_backend.runtime.distributed.rank import run_rank

    run_rank(repository, name, leader)
