"""A job that writes text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from triptych_backend.engine.job import Job, Listener, Prompt
from triptych_backend.engine.sampling import Sampler, Sampling, TokenScore, score
from triptych_backend.engine.text import Detokenizer, StopScanner
from triptych_backend.runtime.protocol import Segment, SegmentOutput


@dataclass(frozen=True)
class GenerationOptions:
    max_tokens: int
    min_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stop_words: Sequence[str] = ()
    eos_ids: Sequence[int] = ()
    stream: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_logprobs: int = 0


@dataclass(slots=True)
class Piece:
    """What is new since the last piece. `num_output_tokens` alone counts from the start.

    `text` is filled only for a request with stop strings, whose text decides when it ends. Others
    are decoded as they are sent, several tokens at a time and while the device works.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)
    num_output_tokens: int = 0
    finish_reason: str = ""

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            [one for piece in pieces for one in piece.scores],
            [one for piece in pieces for one in piece.prompt_scores],
            pieces[-1].num_output_tokens,
            pieces[-1].finish_reason,
        )


class GenerationJob(Job[Piece]):
    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        tokenizer: Tokenizer,
        listener: Listener[Piece],
    ) -> None:
        super().__init__(prompt, options.max_tokens, listener)
        self._options = options
        self._num_prompt = len(prompt)
        self._sampler = Sampler(options.sampling, prompt.ids)
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopScanner(options.stop_words)
        self._piece = Piece()

    def segment(self, slot: int, start: int, end: int) -> Segment:
        segment, options = super().segment(slot, start, end), self._options
        if options.prompt_logprobs and start < self._num_prompt:
            segment.num_logits = max(0, end - max(start, self.prompt.num_image_rows))
        if end >= self._num_prompt and options.max_tokens:
            may_stop = end - self._num_prompt >= options.min_tokens
            segment.pick = self._sampler.next_pick(() if may_stop else options.eos_ids)
            segment.continues = end - self._num_prompt + 1 < options.max_tokens
            if options.logprobs:
                segment.num_logits = segment.num_logits or 1
        return segment

    def advance(self, end: int, output: SegmentOutput) -> bool:
        options, piece = self._options, self._piece
        if output.logits is not None:
            for position, logits in enumerate(output.logits, end - len(output.logits)):
                if position + 1 < self._num_prompt:
                    following = self.ids[position + 1 - self.prompt.num_image_rows]
                    piece.prompt_scores.append(score(logits, following, options.top_logprobs))
        if end < self._num_prompt:
            return False
        piece.finish_reason = self._write(output) if options.max_tokens else "length"
        if piece.finish_reason or options.stream:
            self._piece = Piece()
            self.listener.put(piece)
        return bool(piece.finish_reason)

    def _write(self, output: SegmentOutput) -> str:
        """Add one token to the piece, and return the reason to finish, if there is one."""
        options, piece, token = self._options, self._piece, output.token
        assert token is not None
        piece.num_output_tokens = len(self.ids) - len(self.prompt.ids) + 1
        may_stop = piece.num_output_tokens > options.min_tokens
        self._sampler.record(token)
        self.ids.append(token)
        piece.token_ids.append(token)
        if options.logprobs:
            assert output.logits is not None
            piece.scores.append(score(output.logits[-1], token, options.top_logprobs))

        ended = token in options.eos_ids
        last = ended or piece.num_output_tokens == options.max_tokens
        if not options.stop_words:
            return "stop" if ended else "length" if last else ""
        text = "" if ended else self._detokenizer.add(token)
        if last:
            text += self._detokenizer.flush()
        text, stopped = self._stops.add(text, may_stop)
        piece.text += text + (self._stops.flush() if last else "")
        return "stop" if ended or stopped else "length" if last else ""
