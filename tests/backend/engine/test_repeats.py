import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoRepeatNGramLogitsProcessor

from triptych_backend.engine.repeats import NoRepeat, as_history


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 5), st.integers(0, 20))
def test_it_is_transformers_rule_on_the_window(ids, size, window):
    scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([ids[-window:]]), torch.zeros(1, 4))
    banned = NoRepeat(size, 4, window).banned(as_history(ids))
    assert sorted(banned) == scores[0].isinf().nonzero().flatten().tolist()


def test_a_token_is_banned_unless_it_is_allowed_or_the_last_one_left():
    history = as_history([5, 6, 7, 5, 6])
    assert NoRepeat(3, 9).banned(history) == [7]
    assert NoRepeat(3, 9, allowed=[7]).banned(history) == []
    assert NoRepeat(1, 3).banned(as_history([0, 1]), [2]) == [2]
