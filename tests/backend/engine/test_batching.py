"""An encoder's queue and batches, and cutting texts to fit."""

import itertools
from contextlib import closing

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from support.encoders import letter_tokenizer
from support.serving import wait_until
from support.stepping import Recorder
from triptych_backend.engine import encoding
from triptych_backend.engine.batching import Rounds, Work, into_batches
from triptych_backend.engine.encoding import EncoderEngine, EncoderTask, Tokens
from triptych_backend.inputs.items import Item
from triptych_contract.errors import Cancelled, InternalError
from triptych_contract.manifest import EncoderManifest, EncoderSpec
from triptych_contract.settings import Settings

SIZES = st.tuples(st.integers(1, 60), st.integers(0, 1))
TOKENIZER = letter_tokenizer().backend_tokenizer


def work(owner, sizes):
    return [Work(owner, index, *size) for index, size in enumerate(sizes)]


@given(st.lists(st.lists(SIZES, min_size=1), min_size=1), st.integers(1, 200), st.integers(1, 4))
def test_rounds_keep_to_the_budget_give_each_item_once_and_take_turns(requests, budget, takers):
    rounds, order = Rounds(budget), []
    for owner, sizes in enumerate(requests):
        rounds.add(work(owner, sizes))
    while rounds:
        taken = rounds.take(takers)
        assert len(taken) == 1 or sum(one.length for one in taken) <= budget
        order += taken
    expected = [
        (owner, index) for owner, sizes in enumerate(requests) for index in range(len(sizes))
    ]
    assert sorted((one.owner, one.index) for one in order) == expected
    assert [one.owner for one in order[: len(requests)]] == list(range(len(requests)))


@given(st.lists(SIZES, max_size=7), st.integers(1, 5), st.integers(1, 200), st.integers(0, 40))
def test_batches_keep_their_limits_and_no_other_cut_is_cheaper(sizes, lines, cells, run):
    def cost(batches):
        grids = [len(batch) * max(one.length for one in batch) for batch in batches]
        allowed = all(
            len({one.kind for one in batch}) == 1
            and (len(batch) == 1 or (len(batch) <= lines and grid <= cells))
            for batch, grid in zip(batches, grids, strict=True)
        )
        return sum(grids) + run * len(batches) if allowed else np.inf

    items = sorted(work(0, sizes), key=lambda one: (one.kind, one.length))
    batches = into_batches(items, lines, cells, run)
    assert sorted(one.index for batch in batches for one in batch) == list(range(len(sizes)))
    for count in range(len(items)):
        for cuts in itertools.combinations(range(1, len(items)), count):
            other = [items[a:b] for a, b in itertools.pairwise([0, *cuts, len(items)])]
            assert cost(batches) <= cost(other)
    assert cost(batches) < np.inf


@given(
    st.integers(0, 30), st.integers(0, 30), st.integers(5, 50), st.sampled_from(["left", "right"])
)
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(first, second, keep, side):
    texts = (
        " ".join("abcdefghij"[n % 10] for n in range(first)),
        " ".join("xyz"[n % 3] for n in range(second)),
    )
    TOKENIZER.no_truncation()
    whole = TOKENIZER.encode(*texts)
    ranges = range(1, 1 + first), range(2 + first, 2 + first + second)
    ours = Item("", whole.ids, ranges, whole.offsets, whole.type_ids).cut(
        len(whole.ids) - keep, side
    )
    TOKENIZER.enable_truncation(keep, direction=side)
    theirs = TOKENIZER.encode(*texts)
    assert (ours.ids, ours.spans, ours.segments) == (theirs.ids, theirs.offsets, theirs.type_ids)


class Doubler:
    """An encoder that cannot read the id 13."""

    lanes, run_cost_tokens = 2, 1000

    def __call__(self, batch, outputs, alone):
        assert 13 not in batch["input_ids"]
        hidden = 2.0 * batch["input_ids"][..., None]
        return {name: hidden if name == "hidden" else hidden.sum(1) for name in outputs}


MANIFEST = EncoderManifest(
    name="m", source=None, language=None, encoder=EncoderSpec(["input_ids"], 0, "")
)


def test_requests_for_different_tasks_share_one_batch():
    encoder, recorders = Doubler(), [Recorder() for _ in range(3)]
    encoder.lanes = 1
    jobs = [
        (3, "hidden", lambda _, rows: rows[-1:]),
        (9, "logits", lambda _, row: row[None]),
        (17, "hidden", lambda _, rows: rows),
    ]
    with closing(EncoderEngine(encoder, MANIFEST, Settings())) as engine:
        with engine._changed:
            for (length, output, pool), recorder in zip(jobs, recorders, strict=True):
                engine.submit(EncoderTask([Tokens([5] * length)], output, pool, recorder))
        wait_until(lambda: all(one.results for one in recorders))
    assert engine.num_steps == 1
    assert [one.results[0][0][:, 0].tolist() for one in recorders] == [[10], [90], [10] * 17]


def test_a_failing_or_cancelled_request_ends_alone(monkeypatch):
    monkeypatch.setattr(encoding, "_POLL_S", 0)
    cases = [[[1, 2], [3]] * 9, [[4], [13], [5]], [[6]] * 50, [[7, 8, 9]]]
    recorders = [Recorder() for _ in cases]
    recorders[2].is_cancelled = True
    with closing(EncoderEngine(Doubler(), MANIFEST, Settings())) as engine:
        with engine._changed:
            for items, recorder in zip(cases, recorders, strict=True):
                engine.submit(
                    EncoderTask(list(map(Tokens, items)), "hidden", lambda _, x: x, recorder)
                )
        wait_until(lambda: all(one.results or one.errors for one in recorders))
    assert [list(map(type, one.errors)) for one in recorders] == [
        [],
        [InternalError],
        [Cancelled],
        [],
    ]
    for index in (0, 3):
        (rows,) = recorders[index].results
        assert [(one[:, 0] / 2).tolist() for one in rows] == cases[index]
