import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from triptych_backend.engine.text import Detokenizer, StopScanner
from triptych_export.checkpoint import open_checkpoint


@pytest.fixture(scope="module")
def gpt2():
    folder = open_checkpoint("openai-community/gpt2").folder
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def pieces_of(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
@example("😀聪 é\0 ")
def test_no_piece_holds_part_of_a_character(gpt2, text):
    pieces = pieces_of(gpt2, gpt2.encode(text).ids)
    assert "".join(pieces) == text
    assert pieces[-1] == ""


@given(
    st.lists(st.integers(94, 255) | st.integers(0, 50300) | st.sampled_from([50256, 47249, 4210]))
)
def test_pieces_join_to_one_decode_even_for_broken_bytes(gpt2, ids):
    assert "".join(pieces_of(gpt2, ids)) == gpt2.decode(ids)


@given(st.lists(st.lists(st.integers(94, 255) | st.integers(0, 50300), max_size=5)))
def test_tokens_may_come_several_at_a_time(gpt2, groups):
    detokenizer = Detokenizer(gpt2)
    text = "".join(detokenizer.add(*ids) for ids in groups) + detokenizer.flush()
    assert text == gpt2.decode([token for ids in groups for token in ids])


@given(st.lists(st.integers(0, 3)))
def test_pieces_join_where_the_decoder_drops_a_first_space(ids):
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "b": 1, "▁": 2, "▁c": 3}, "b"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)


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


@given(st.text("a é😀鑫", max_size=12), st.booleans())
def test_a_sentencepiece_stream_keeps_whole_characters_and_its_first_space(text, continues):
    pieces = ["a", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    stream = Detokenizer(tokenizer, tokenizer.encode("é").ids * continues)
    sent = [stream.add(token) for token in tokenizer.encode(text.replace(" ", "\u2581")).ids]
    assert "".join(sent) + stream.flush() == (text if continues else text.removeprefix(" "))
