"""From tokens to text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer


class Detokenizer:
    """The pieces join to what decoding all the ids at once gives, special tokens left out."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        """`after` is the text that this continues, where a first word must keep its space."""
        self._tokenizer = tokenizer
        # Some decoders treat a first token differently, so the window starts with ids already sent.
        self._window: list[int] = []
        self._num_sent_ids = 0
        self._num_sent_chars = 0
        # A plain letter stands in for it, since its own last token may be part of a character.
        if (
            tokenizer.decode(list(after[-1:]))
            and (letter := tokenizer.token_to_id("a")) is not None
        ):
            self.add(letter)

    def add(self, *token_ids: int) -> str:
        self._window = [*self._window, *token_ids]  # Not in place: a copy goes its own way.
        text: str = self._tokenizer.decode(self._window)
        # Replacement marks at the end may be a character whose other bytes are still to come.
        whole = text.rstrip("\ufffd")
        new = whole[self._num_sent_chars :]
        self._num_sent_chars += len(new)
        if new and whole == text:
            rest = self._window[self._num_sent_ids :]
            self._window, self._num_sent_ids = rest, len(rest)
            self._num_sent_chars = len(self._tokenizer.decode(rest))
        return new

    def flush(self) -> str:
        text: str = self._tokenizer.decode(self._window)
        return text[self._num_sent_chars :]


class StopScanner:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def add(self, text: str, may_stop: bool = True) -> tuple[str, bool]:
        """The text that can go out, and whether a stop string followed it."""
        text, self._held = self._held + text, ""
        if may_stop and (found := [at for stop in self._stops if (at := text.find(stop)) >= 0]):
            return text[: min(found)], True
        for at in range(len(text) if self._stops else 0):
            tail = text[at:]
            if any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:at], False
        return text, False

    def flush(self) -> str:
        return self._held
