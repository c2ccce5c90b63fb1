"""A step's token ids as the network's input."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from triptych_backend.runtime.batch import IMAGE, PENDING


class Table(Protocol):
    """Token embeddings, [vocab, width]: a tensor, or a rank's share that acts as the whole."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, ids: Tensor, /) -> Tensor: ...


def embed(table: Table, token_ids: Tensor, pending: Tensor, image_rows: Tensor | None) -> Tensor:
    """`pending` and `image_rows` have an entry for each token, and count where its id says so."""
    # The last draw may have been NOT_FINITE, which the host has yet to learn.
    text = table[torch.where(token_ids == PENDING, pending, token_ids).clamp(min=0)]
    if image_rows is None:
        return text
    return torch.where((token_ids == IMAGE)[..., None], image_rows, text)
