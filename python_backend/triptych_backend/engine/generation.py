"""A job that writes text."""

import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from triptych_backend.arrays import Floats
from triptych_backend.engine.drafts import Drafter
from triptych_backend.engine.job import Job, Listener, Prompt
from triptych_backend.engine.prefixes import block_keys
from triptych_backend.engine.repeats import NoRepeat, as_history
from triptych_backend.engine.sampling import Sampler, Sampling, TokenScore, score
from triptych_backend.engine.text import Detokenizer, StopScanner
from triptych_backend.runtime.picking import pick_token
from triptych_backend.runtime.protocol import BLOCK_ROWS, Pick, Segment, SegmentOutput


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
    num_beams: int = 1
    length_penalty: float = 1.0
    no_repeat: NoRepeat | None = None


@dataclass(slots=True)
class Piece:
    """What is new since the last piece. `num_output_tokens` and `first_token_at` are the whole's.

    `text` is filled only for a request with stop strings, whose text decides when it ends. Others
    are decoded as they are sent, several tokens at a time and while the device works.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)
    num_output_tokens: int = 0
    finish_reason: str = ""
    first_token_at: float = 0.0

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            [one for piece in pieces for one in piece.scores],
            [one for piece in pieces for one in piece.prompt_scores],
            pieces[-1].num_output_tokens,
            pieces[-1].finish_reason,
            pieces[-1].first_token_at,
        )


class Writer:
    """One continuation of a prompt: how to choose its next token, and what it has not yet sent."""

    def __init__(self, prompt: Prompt, options: GenerationOptions, tokenizer: Tokenizer) -> None:
        self._options = options
        # As in transformers, a decoder is not penalised for repeating its source.
        read = prompt.continued
        self._sampler = Sampler(options.sampling, read)
        self._history = as_history(read) if options.no_repeat else ""
        self._detokenizer = Detokenizer(tokenizer, read)
        self._stops = StopScanner(options.stop_words)
        self.piece = Piece()

    def fork(self) -> "Writer":
        other = copy(self)
        other._sampler, other.piece = self._sampler.fork(), Piece.join([self.piece])
        other._detokenizer, other._stops = copy(self._detokenizer), copy(self._stops)
        return other

    def next_pick(self) -> Pick:
        may_stop = self.piece.num_output_tokens >= self._options.min_tokens
        banned, rule = () if may_stop else self._options.eos_ids, self._options.no_repeat
        return self._sampler.next_pick(rule.banned(self._history, banned) if rule else banned)

    def take(self) -> Piece:
        piece = self.piece
        self.piece = Piece(
            num_output_tokens=piece.num_output_tokens, first_token_at=piece.first_token_at
        )
        return piece

    def write(self, token: int, logits: Floats | None) -> None:
        """`logits` ends with the row that the token was chosen from."""
        options, piece = self._options, self.piece
        piece.num_output_tokens += 1
        piece.first_token_at = piece.first_token_at or time.monotonic()
        self._sampler.record(token)
        piece.token_ids.append(token)
        if options.no_repeat:
            self._history += chr(token)
        if options.logprobs:
            assert logits is not None
            piece.scores.append(score(logits[-1], token, options.top_logprobs))

        ended = token in options.eos_ids
        last = ended or piece.num_output_tokens == options.max_tokens
        if options.stop_words:
            text = "" if ended else self._detokenizer.add(token)
            if last:
                text += self._detokenizer.flush()
            text, stopped = self._stops.add(text, piece.num_output_tokens > options.min_tokens)
            piece.text += text + (self._stops.flush() if last else "")
            ended |= stopped
        piece.finish_reason = "stop" if ended else "length" if last else ""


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
        self._num_prompt = prompt.num_image_rows + len(self.ids)
        self._writer = Writer(prompt, options, tokenizer)
        self._drafter: Drafter | None = None
        if prompt.start_id is None and not options.prompt_logprobs:
            # Two rows are left to read: one alone would take a kernel that rounds differently.
            ends = range(BLOCK_ROWS, self._num_prompt - 1, BLOCK_ROWS)
            self.prefix_keys = block_keys(Job.segment(self, 0, n - BLOCK_ROWS, n) for n in ends)

    def guess(self, least_chance: float, most: int) -> None:
        options, written = self._options, self._writer.piece.num_output_tokens
        self._drafter = self._drafter or Drafter(bool(options.sampling.temperature))
        if written and self.num_slots == 1:
            most = min(most, options.max_tokens - written - 1)
            self.guesses = self._drafter.guess(self.ids, least_chance, most)

    def segment(self, slot: int, start: int, end: int) -> Segment:
        if guesses := self.guesses:
            return Segment(slot, start, [self.ids[-1], *guesses], num_logits=1 + len(guesses))
        segment, options = super().segment(slot, start, end), self._options
        if options.prompt_logprobs and start < self._num_prompt:
            segment.num_logits = max(0, end - max(start, self.prompt.num_image_rows))
        if end >= self._num_prompt and options.max_tokens:
            segment.pick = self._writer.next_pick()
            more = end - self._num_prompt + 1 < options.max_tokens
            segment.continues = more and not self._drafter
            if options.logprobs:
                segment.num_logits = segment.num_logits or 1
        return segment

    def advance(self, end: int, outputs: Sequence[SegmentOutput]) -> bool:
        self.num_accepted = 0
        if outputs[0].logits is not None and end <= self._num_prompt:
            self._score_prompt(end, outputs[0].logits)
        if end < self._num_prompt:
            return False
        if self._options.max_tokens:
            self._extend(outputs)
        else:
            self._writer.piece.finish_reason = "length"
        done = bool(self._writer.piece.finish_reason)
        if done or (self._options.stream and self.num_slots == 1):
            self.listener.put(self._writer.take())
        return done

    def _extend(self, outputs: Sequence[SegmentOutput]) -> None:
        (output,) = outputs
        if not self.guesses:
            assert output.token is not None
            self.ids.append(output.token)
            self._writer.write(output.token, output.logits)
            return
        assert output.logits is not None
        for logits, guess in zip(output.logits, [*self.guesses, None], strict=True):
            self.ids.append(token := pick_token(logits, self._writer.next_pick()))
            self._writer.write(token, logits[None])
            if token != guess or self._writer.piece.finish_reason:
                return
            self.num_accepted += 1

    def _score_prompt(self, end: int, rows: Floats) -> None:
        for position, logits in enumerate(rows, end - len(rows)):
            if position + 1 < self._num_prompt:
                following = self.ids[position + 1 - self.prompt.num_image_rows]
                found = score(logits, following, self._options.top_logprobs)
                self._writer.piece.prompt_scores.append(found)
