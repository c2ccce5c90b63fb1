"""The language model's results as output tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.engine.generation import GenerationOptions, Piece
from triptych_backend.engine.job import Prompt
from triptych_backend.engine.sampling import TokenScore
from triptych_backend.engine.text import Detokenizer
from triptych_backend.pooling.methods import Pooling
from triptych_backend.stages.context import Reply
from triptych_backend.stages.inputs import strings
from triptych_backend.stages.sender import Outbox, Sender
from triptych_contract.errors import RequestError


class TextOutbox(Outbox[Piece]):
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
        self._detokenizer = Detokenizer(tokenizer, prompt.continued)
        self._first = True

    def can_wait(self, result: Piece) -> bool:
        return not (self._first or result.finish_reason)

    def render(self, results: list[Piece]) -> tuple[Tensors, bool]:
        self._on_piece(piece := Piece.join(results))
        if not self._options.stop_words:
            ids = piece.token_ids[:-1] if piece.finish_reason == "stop" else piece.token_ids
            piece.text = self._detokenizer.add(*ids)
            if piece.finish_reason:
                piece.text += self._detokenizer.flush()
        outputs: Tensors = {
            "text_output": strings([piece.text]),
            "token_ids": np.array(piece.token_ids, np.int32),
            "finish_reason": strings([piece.finish_reason]),
            "num_input_tokens": np.array([len(self._prompt)], np.int32),
            "num_output_tokens": np.array([piece.num_output_tokens], np.int32),
        }
        if self._options.logprobs:
            outputs |= self._scores("", piece.token_ids, piece.scores)
        if self._options.prompt_logprobs and self._first:
            outputs["prompt_text"] = strings([self._tokenizer.decode(self._prompt.ids)])
            outputs["prompt_token_ids"] = np.array(self._prompt.ids, np.int32)
            outputs |= self._scores("prompt_", self._prompt.ids, piece.prompt_scores)
        self._first = False
        return outputs, bool(piece.finish_reason)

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


class HiddenStateOutbox(Outbox[tuple[int, Floats]]):
    """Gathers the pooled rows of a request's items, which finish in any order."""

    def __init__(
        self,
        reply: Reply,
        sender: Sender,
        count: int,
        passed_on: Tensors,
        abandoned: Callable[[], bool],
    ) -> None:
        super().__init__(reply, sender)
        self._count = count
        self._passed_on = passed_on
        self._abandoned = abandoned
        self._states: dict[int, Floats] = {}

    def cancelled(self) -> bool:
        return self._abandoned() or super().cancelled()

    def render(self, results: list[tuple[int, Floats]]) -> tuple[Tensors, bool] | None:
        self._states.update(results)
        if len(self._states) < self._count:
            return None
        states = [self._states[index] for index in range(self._count)]
        return {
            "hidden_states": np.concatenate(states),
            "hidden_lengths": np.array([len(one) for one in states], np.int32),
            **self._passed_on,
        }, True


@dataclass(frozen=True)
class ItemListener:
    """One item's share of a `HiddenStateOutbox`."""

    outbox: HiddenStateOutbox
    index: int
    pooling: Pooling
    ids: list[int]

    def put(self, result: Floats) -> None:
        self.outbox.put((self.index, self.pooling(result, self.ids)))

    def fail(self, error: RequestError) -> None:
        self.outbox.fail(error)

    def cancelled(self) -> bool:
        return self.outbox.cancelled()
