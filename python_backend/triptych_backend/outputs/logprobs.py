"""Log-probabilities as output tensors, with the text and the bytes of their tokens.

Bytes travel in hexadecimal, since Triton's JSON routes can carry only UTF-8.
"""

from collections.abc import Sequence

import numpy as np

from triptych_backend.arrays import Tensors, strings
from triptych_backend.engine.continuation import GenerationOptions, Piece
from triptych_backend.engine.sampling import TokenScore
from triptych_backend.engine.text import TextOptions, TokenTexts, token_name
from triptych_backend.engine.vocabulary import Vocabulary


class SampleLogprobs:
    """Takes one sample's pieces in order."""

    def __init__(self, vocabulary: Vocabulary, options: GenerationOptions) -> None:
        self._vocabulary = vocabulary
        self._options = options
        self._texts = TokenTexts(vocabulary, options.text)

    def outputs(self, piece: Piece) -> Tensors:
        texts = []
        own_bytes = []
        top_bytes = []
        for score in piece.scores:
            is_first = self._texts.is_at_start
            top_bytes += [self._vocabulary.bytes_of(one, is_first) for one in score.top_ids]
            text, written = self._texts.add(
                score.token_id if self._options.writes(score.token_id) else None,
                is_last=bool(piece.finish_reason) and score is piece.scores[-1],
            )
            texts.append(text)
            own_bytes.append(written.hex())
        outputs = _scores(piece.scores, texts, top_bytes, self._options.top_logprobs)
        outputs["token_bytes"] = strings(own_bytes)
        if self._options.top_logprobs:
            spelt = strings([one.hex() for one in top_bytes])
            outputs["top_token_bytes"] = spelt.reshape(outputs["top_token_ids"].shape)
        return outputs


def prompt_logprobs(
    ids: Sequence[int],
    texts: Sequence[str] | None,
    scores: Sequence[TokenScore],
    num_top: int,
    vocabulary: Vocabulary,
) -> Tensors:
    """Without `texts`, the ids are decoded."""
    if texts is None:
        decoder = TokenTexts(vocabulary, TextOptions())
        texts = [decoder.add(one, is_last=at == len(ids) - 1)[0] for at, one in enumerate(ids)]
    top_bytes = [vocabulary.bytes_of(one) for score in scores for one in score.top_ids]
    outputs = _scores(scores, texts, top_bytes, num_top)
    outputs["text"] = strings(["".join(texts)])
    outputs["token_ids"] = np.array(ids, np.int32)
    outputs["token_ranks"] = np.array([score.rank for score in scores], np.int32)
    return {f"prompt_{name}": tensor for name, tensor in outputs.items()}


def _scores(
    scores: Sequence[TokenScore], texts: Sequence[str], top_bytes: Sequence[bytes], num_top: int
) -> Tensors:
    outputs: Tensors = {
        "token_logprobs": np.array([score.logprob for score in scores], np.float32),
        "token_texts": strings(texts),
    }
    if num_top:
        tops = {
            "top_token_ids": np.array([score.top_ids for score in scores], np.int32),
            "top_token_logprobs": np.array([score.top_logprobs for score in scores], np.float32),
            "top_token_texts": strings([token_name(one) for one in top_bytes]),
        }
        outputs |= {name: one.reshape(len(scores), num_top) for name, one in tops.items()}
    return outputs
