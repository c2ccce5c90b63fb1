"""Text from tokens, against transformers, for each of the three ways that tokenizers spell."""

import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from support import tiny
from triptych_backend.engine.text import (
    Detokenizer,
    StoppingText,
    StopScanner,
    TextOptions,
    TokenTexts,
    token_name,
)
from triptych_backend.engine.vocabulary import Vocabulary
from triptych_backend.inputs.items import Item

TEXTS = st.text("ab .\n,é😀鑫猫", max_size=14) | st.text(st.characters(codec="utf-8"), max_size=8)
# A number picks a token: mostly among the first few hundred, where the bytes and the specials are.
PICKS = st.lists(st.integers(0, 280) | st.integers(0, 60000) | st.just(-1), max_size=16)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "byte-fallback"])
def theirs(request):
    if request.param == "byte-fallback":
        return tiny.byte_fallback_tokenizer()
    source = "openai-community/gpt2" if request.param == "byte-level" else "google-t5/t5-small"
    return transformers.AutoTokenizer.from_pretrained(source)


@pytest.fixture(scope="module")
def vocabulary(theirs):
    return Vocabulary(theirs.backend_tokenizer)


def ids_of(theirs, picks):
    """-1 is the end token. Two ids lie past the vocabulary, as a padded network's do."""
    size = theirs.backend_tokenizer.get_vocab_size() + 2
    return [theirs.eos_token_id if pick < 0 else pick % size for pick in picks]


def decode(theirs, ids, skip=True):
    return theirs.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def streamed(vocabulary, ids, step=1, **options):
    stream = Detokenizer(vocabulary, TextOptions(**options))
    return [*(stream.add(*ids[at : at + step]) for at in range(0, len(ids), step)), stream.flush()]


@given(PICKS, st.integers(1, 5), st.booleans())
def test_pieces_join_to_transformers_text_even_for_broken_bytes(
    theirs, vocabulary, picks, step, skip
):
    ids = ids_of(theirs, picks)
    pieces = streamed(vocabulary, ids, step, skip_special_tokens=skip)
    assert "".join(pieces) == decode(theirs, ids, skip)


@given(TEXTS, st.integers(0, 3))
@example("鑫鑫", 1)
def test_a_text_cut_inside_a_character_streams_as_it_decodes(theirs, vocabulary, text, cut):
    ids = theirs.encode(text, add_special_tokens=False)
    ids = ids[: len(ids) - cut]
    assert "".join(streamed(vocabulary, ids)) == decode(theirs, ids)


@given(TEXTS, TEXTS)
@example("a ", "b")
@example(" ", "b")
def test_a_continuation_keeps_the_space_that_it_has_in_the_whole(theirs, vocabulary, before, after):
    prompt, ids = theirs.encode(before), theirs.encode(after, add_special_tokens=False)
    pieces = streamed(vocabulary, ids, continues=vocabulary.has_text(prompt))
    assert decode(theirs, prompt) + "".join(pieces) == decode(theirs, prompt + ids)


@given(TEXTS, st.booleans())
def test_the_tokens_texts_and_bytes_join_to_the_text(theirs, vocabulary, text, skip):
    ids = [*theirs.encode(text), theirs.eos_token_id]
    texts = TokenTexts(vocabulary, TextOptions(skip_special_tokens=skip))
    parts = [texts.add(token, is_last=at == len(ids) - 1) for at, token in enumerate(ids)]
    assert "".join(text for text, _ in parts) == decode(theirs, ids, skip)
    assert b"".join(written for _, written in parts).decode() == decode(theirs, ids, skip)


@given(TEXTS)
@example("猫 and 😊 then")
@example("  a")
def test_a_prompts_tokens_join_to_the_text_that_was_sent(theirs, text):
    encoding = theirs.backend_tokenizer.encode(text)
    parts = Item("", encoding.ids, spans=encoding.offsets).token_texts(text)
    assert "".join(parts) == (text if any(end for _, end in encoding.offsets) else "")


@given(PICKS, st.integers(0, 30), st.integers(1, 4), st.booleans())
def test_a_stop_string_ends_the_text_at_the_first_token_whose_decoding_holds_it(
    theirs, vocabulary, picks, start, length, include
):
    ids = ids_of(theirs, picks) or [5]
    stop = decode(theirs, ids).replace("\ufffd", "")[start : start + length] or "a"
    writer, sent = StoppingText(vocabulary, TextOptions([stop], include)), ""
    for count, token in enumerate(ids, 1):
        text, stopped = writer.add(token, may_stop=True, is_last=count == len(ids))
        sent, whole = sent + text, decode(theirs, ids[:count])
        assert stopped == (stop in whole)
        if stopped:
            break
    before, found, _ = whole.partition(stop)
    assert sent == (before + found if include else before)


@pytest.mark.parametrize("lead", ["", "b"])
def test_a_stop_string_may_spell_a_special_token_that_the_text_leaves_out(theirs, vocabulary, lead):
    words = theirs.encode("a b", add_special_tokens=False)
    options = TextOptions([lead + theirs.eos_token, "zz"])
    writer = StoppingText(vocabulary, options)
    results = [writer.add(one, True, False) for one in [*words, theirs.eos_token_id]]
    assert [stopped for _, stopped in results] == [False] * len(words) + [True]
    assert "".join(text for text, _ in results) == "a b".removesuffix(lead)


def test_tokens_that_hold_parts_of_characters_have_names_of_their_own(theirs, vocabulary):
    names = [token_name(vocabulary.bytes_of(token)) for token in range(3 + 0x80, 256)]
    assert len(set(names)) == len(names)


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_text_is_cut_at_the_first_stop_and_nothing_of_it_leaks(chunks, stops):
    scanner, sent, seen = StopScanner(stops), "", ""
    for chunk in chunks:
        text, stopped = scanner.add(chunk)
        sent, seen = sent + text, seen + chunk
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert stopped == bool(found)
        if stopped:
            assert sent == seen[: min(found)]
            return
        held = seen.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + scanner.flush() == seen


def test_a_stop_string_passes_until_stopping_is_allowed():
    scanner = StopScanner(["ab"])
    assert scanner.add("xaba", may_stop=False) == ("xab", False)
    assert scanner.add("b") == ("", True)
