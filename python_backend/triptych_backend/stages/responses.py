"""The language model's results as output tensors."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy

import numpy as np
from tokenizers import Tokenizer

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.engine.continuation import GenerationOptions, Piece
from triptych_backend.engine.prompt import Prompt
from triptych_backend.engine.sampling import TokenScore
from triptych_backend.engine.text import Detokenizer
from triptych_backend.stages.context import Reply
from triptych_backend.stages.inputs import strings
from triptych_backend.stages.sender import Outbox, Sender


class TextOutbox(Outbox[Piece]):
    """A response has the pieces of one sample that have piled up."""

    def __init__(
        self,
        reply: Reply,
        sender: Sender,
        prompt: Prompt,
        options: GenerationOptions,
        tokenizer: Tokenizer,
        on_piece: Callable[[Piece], None] = lambda _: None,
    ) -> None:
        super().__init__(reply, sender)
        self._on_piece = on_piece
        self._prompt = prompt
        self._options = options
        self._tokenizer = tokenizer
        self._fresh_detokenizer = Detokenizer(tokenizer, prompt.text)
        # Of the samples that have sent something.
        self._detokenizers: dict[int, Detokenizer] = {}
        self._prompt_outputs: Tensors | None = None
        self._num_unfinished = self.num_streams = options.num_samples

    def can_wait(self, result: Piece) -> bool:
        return result.index in self._detokenizers and not result.finish_reason

    def render(self, results: list[Piece]) -> Iterator[tuple[Tensors, bool]]:
        by_sample: dict[int, list[Piece]] = {}
        for piece in results:
            by_sample.setdefault(piece.index, []).append(piece)
        for pieces in by_sample.values():
            piece = Piece.join(pieces)
            self._on_piece(piece)
            if piece.finish_reason:
                self._num_unfinished -= 1
            yield self._outputs(piece), not self._num_unfinished

    def _outputs(self, piece: Piece) -> Tensors:
        is_first = piece.index not in self._detokenizers
        if is_first:
            self._detokenizers[piece.index] = copy(self._fresh_detokenizer)
        if not self._options.stop_words:
            detokenizer = self._detokenizers[piece.index]
            ids = piece.token_ids[:-1] if piece.finish_reason == "stop" else piece.token_ids
            piece.text = detokenizer.add(*ids)
            if piece.finish_reason:
                piece.text += detokenizer.flush()
        outputs: Tensors = {
            "text_output": strings([piece.text]),
            "token_ids": np.array(piece.token_ids, np.int32),
            "finish_reason": strings([piece.finish_reason]),
            "num_input_tokens": np.array([self._prompt.num_input_tokens], np.int32),
            "num_output_tokens": np.array([piece.num_output_tokens], np.int32),
        }
        # Every tensor costs time to send, so the pieces in between go without.
        if is_first or piece.finish_reason:
            outputs["num_cached_tokens"] = np.array([piece.num_cached_tokens], np.int32)
        if self._options.num_samples > 1:
            outputs["index"] = np.array([piece.index], np.int32)
        if self._options.logprobs:
            outputs |= self._scores("", piece.token_ids, piece.scores)
        if self._options.prompt_logprobs and is_first:
            if self._prompt_outputs is None:  # They are the same for every sample.
                ids = self._prompt.text
                self._prompt_outputs = {
                    "prompt_text": strings([self._tokenizer.decode(ids)]),
                    "prompt_token_ids": np.array(ids, np.int32),
                    **self._scores("prompt_", ids, piece.prompt_scores),
                }
            outputs |= self._prompt_outputs
        return outputs

    def _scores(self, prefix: str, ids: Sequence[int], scores: Sequence[TokenScore]) -> Tensors:
        outputs: Tensors = {
            "token_logprobs": np.array([one.logprob for one in scores], np.float32),
            "token_texts": strings(self._texts(ids)),
        }
        if self._options.top_logprobs:
            shape = (len(scores), self._options.top_logprobs)
            top = [token for one in scores for token in one.top_ids]
            logprobs = np.array([one.top_logprobs for one in scores], np.float32)
            outputs["top_token_ids"] = np.array(top, np.int32).reshape(shape)
            outputs["top_token_logprobs"] = logprobs.reshape(shape)
            outputs["top_token_texts"] = strings(self._texts(top)).reshape(shape)
        return {prefix + name: tensor for name, tensor in outputs.items()}

    def _texts(self, ids: Sequence[int]) -> list[str]:
        return self._tokenizer.decode_batch([[one] for one in ids], skip_special_tokens=False)


class HiddenStateOutbox(Outbox[list[Floats]]):
    """The pooled rows of a request's items."""

    def __init__(
        self, reply: Reply, sender: Sender, passed_on: Tensors, abandoned: Callable[[], bool]
    ) -> None:
        super().__init__(reply, sender)
        self._passed_on = passed_on
        self._abandoned = abandoned

    def cancelled(self) -> bool:
        return self._abandoned() or super().cancelled()

    def render(self, results: list[list[Floats]]) -> Iterator[tuple[Tensors, bool]]:
        (states,) = results
        outputs: Tensors = {
            "hidden_states": np.concatenate(states),
            "hidden_lengths": np.array([len(one) for one in states], np.int32),
        }
        yield outputs | self._passed_on, True
