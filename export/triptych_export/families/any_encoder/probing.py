"""Small trials that show how a model may be batched, whatever its architecture."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from tokenizers import Tokenizer
from torch import Tensor

from triptych_backend.engine.encoding import Tokens, padded
from triptych_contract.manifest import EncoderSpec
from triptych_models.families.any_encoder import AnyEncoder

# Well above fp32's rounding, and well below the gate's limit.
_SAME = 3e-5
_MIXED_LENGTHS = (4, 7, 12, 33, 70)


def same(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return all(
        a.shape == b.shape and (a - b).norm() <= _SAME * b.norm().clamp(min=1)
        for a, b in zip(ours, theirs, strict=True)
    )


def per_item(outputs: Sequence[Tensor], items: Sequence[Tokens]) -> list[list[Tensor]]:
    """A batch's outputs without their padding."""
    return [
        [out[index, : len(item.ids)] if out.dim() == 3 else out[index] for out in outputs]
        for index, item in enumerate(items)
    ]


class Probe:
    def __init__(
        self, module: AnyEncoder, tokenizer: Tokenizer, text: str, vocab_size: int, context: int
    ) -> None:
        self._module = module
        self._context = context
        encoding = tokenizer.encode(text)
        own = [at for at, owner in enumerate(encoding.sequence_ids) if owner == 0]
        self._before = encoding.ids[: own[0]]
        self._after = encoding.ids[own[-1] + 1 :]
        self._words = [one for one in encoding.ids[own[0] : own[-1]] if one < vocab_size]

    def item(self, length: int, start: int = 0) -> Tokens:
        """A text of this many tokens in all, or of as many as the model's context holds."""
        count = max(1, min(length, self._context) - len(self._before) - len(self._after))
        return Tokens([*self._before, *self._words[start : start + count], *self._after])

    def batches(self, spec: EncoderSpec) -> list[list[Tokens]]:
        """Batches that `spec` allows, in several shapes."""
        mixed = [self.item(n if spec.pads else 11, start=n) for n in _MIXED_LENGTHS]
        paired = replace(mixed[1], segments=[0, 0, *[1] * (len(mixed[1].ids) - 2)])
        rows = getattr(self._module.model.config, "type_vocab_size", 0) or 0
        return [mixed, [self.item(1)], [paired if rows > 1 else mixed[1]], [self.item(512)]]

    @torch.no_grad()
    def run(self, items: Sequence[Tokens], spec: EncoderSpec) -> list[list[Tensor]]:
        return per_item(self._module(*map(torch.from_numpy, padded(items, spec).values())), items)

    def usual_pooling(self, spec: EncoderSpec) -> str:
        """A decoder's first token cannot see what follows it, so its last one is pooled."""
        item = self.item(9)
        other = Tokens([*item.ids[:2], *self.item(9, start=20).ids[2:]])
        first, second = (self.run([one], spec)[0][0][0] for one in (item, other))
        return "last" if torch.allclose(first, second, rtol=0, atol=1e-7) else "cls"

    def batching_rules(self, spec: EncoderSpec) -> EncoderSpec:
        pair = [self.item(11), self.item(11, start=30)]
        if not self._same_as_alone(pair, spec):
            return replace(spec, batches=False, pads=False)
        if self._after:  # BART's classifier, for one, finds its row by looking for the end token.
            pair[0].ids[len(pair[0].ids) // 2] = self._after[-1]
            if not self._same_as_alone(pair, spec):
                spec = replace(spec, counted_id=self._after[-1])
        return replace(spec, pads=self._same_as_alone(self.batches(spec)[0], spec))

    def _same_as_alone(self, items: Sequence[Tokens], spec: EncoderSpec) -> bool:
        alone = [self.run([item], spec)[0] for item in items]
        try:
            return all(map(same, self.run(items, spec), alone))
        except Exception:  # A model may refuse such a batch outright.
            return False
