"""What a bridge is trained to do, and how it is scored."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych_models.families.gpt2 import Gpt2

Caption = tuple[int, ...]
_MAX_RIVALS = 256


class CaptionPicker(nn.Module):
    """A throwaway head that teaches the Q-Former to look, without paying for the language model.

    It scores the mean query against captions, each the sum of a vector per token. With few
    distinct captions that is a classifier; with free-form ones it is a contrastive loss.
    """

    def __init__(self, captions: Sequence[Caption], width: int) -> None:
        super().__init__()
        self.captions = sorted(set(captions))
        tokens = sorted({token for caption in self.captions for token in caption})
        self.row_of = {token: row for row, token in enumerate(tokens)}
        self.words = nn.EmbeddingBag(len(tokens), width, mode="sum")
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, queries: Tensor, captions: Sequence[Caption]) -> Tensor:
        """queries [batch, queries, width] -> the loss of picking each one's caption."""
        drawn = torch.randperm(len(self.captions))[:_MAX_RIVALS].tolist()
        rivals = list(dict.fromkeys([*captions, *(self.captions[index] for index in drawn)]))
        rows = torch.tensor([self.row_of[token] for caption in rivals for token in caption])
        starts = torch.tensor([0, *map(len, rivals[:-1])]).cumsum(0)
        scores = queries.mean(1) @ self.words(rows, starts).T
        targets = torch.tensor([rivals.index(caption) for caption in captions])
        return functional.cross_entropy(scores.float(), targets, label_smoothing=0.1)


def teacher_forced(
    language_model: Gpt2, image_embeds: Tensor, captions: Sequence[Caption], bos_id: int
) -> tuple[Tensor, Tensor]:
    """Run [image rows, BOS, caption]. Captions end with EOS.

    Returns the mean loss on caption tokens, and for each caption whether every token was the top
    choice, which is whether greedy decoding would write it.
    """
    longest = max(map(len, captions))
    targets = torch.tensor([[*caption, *[-1] * (longest - len(caption))] for caption in captions])
    real = targets >= 0
    ids = functional.pad(targets[:, :-1].clamp(min=0), (1, 0), value=bos_id)
    embeds = torch.cat([image_embeds.float(), language_model.tokens(ids)], dim=1)
    scored = functional.pad(real, (image_embeds.shape[1], 0)).flatten().nonzero()[:, 0]
    _, logits = language_model(embeds, torch.arange(embeds.shape[1]), scored)
    right = torch.ones_like(real)
    right[real] = logits.argmax(-1) == targets[real]
    return functional.cross_entropy(logits.float(), targets[real]), right.all(1)
