"""A device's step under a CUDA graph's rules, for both runtimes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import parity, tiny
from support.graph_capture import CapturingDevice, NotCapturable
from support.oracle import Oracle, error
from support.pretend_gpu import pretend_gpu
from support.stepping import Bench, loader
from triptych_backend.engine.sampling import Sampling
from triptych_contract import layout
from triptych_contract.errors import NotFinite
from triptych_contract.manifest import LanguageSpec
from triptych_contract.settings import Settings
from triptych_contract.step_shapes import StepShapes


@pytest.fixture(scope="module")
def oracle(tiny_bridge):
    return Oracle(tiny_bridge)


@pytest.fixture(scope="module", params=["torch", "tensorrt"])
def repository(request, tiny_export):
    return tiny_export(request.param)


@pytest.fixture(scope="module")
def captured(repository):
    with pretend_gpu(repository) as device:
        return Bench(repository, max_batch_sequences=4, max_batch_tokens=40), device


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_the_capture_refuses_what_a_gpu_would(work):
    x = torch.ones(3)
    with pytest.raises(NotCapturable):
        CapturingDevice().capture(lambda: work(x))


def test_a_replay_sees_new_values_in_its_buffers_and_no_new_python():
    x, factor = torch.ones(2), [2]
    replay = CapturingDevice().capture(lambda: x * factor[0])
    x[0], factor[0] = 5, 3
    assert replay().tolist() == [10, 2]


def test_replays_write_the_references_text_with_one_wait_a_step(captured, oracle):
    bench, device = captured
    before, steps, answers, expected = device.counts.copy(), bench.engine.counters.steps, [], []
    for index, text in enumerate(parity.TEXTS):
        picture = parity.PICTURES[0] if index % 3 == 0 else None
        ids, rows = oracle.tokenizer.encode(text), None
        if picture:
            ids, rows = [oracle.tokenizer.bos_token_id, *ids], oracle.image_rows(picture)
        count, options = 20 - 2 * index, {"repetition_penalty": 1.0 + index % 2}
        answers.append(
            bench.generate(ids, count, rows, sampling=Sampling(**options), eos_ids=[256])
        )
        expected.append(oracle.generate(text, picture, count, **options)[1])
        bench.engine.step()
    bench.drain()

    counts, steps = device.counts - before, bench.engine.counters.steps - steps
    assert [answer.ids for answer in answers] == expected
    assert counts["synchronize"] == steps <= counts["replay"]
    if bench.engine.runner.info.paged:  # Prompts and decoding share one graph.
        assert counts["replay"] == steps
    assert counts["capture"] == 0


def test_a_step_is_launched_before_the_last_is_read_and_a_cancelled_one_leaves_no_trace(captured):
    bench, device = captured
    before = device.counts.copy()
    alone = bench.generate([4, 5, 6], 12)
    bench.engine.step()
    assert (device.counts - before)["synchronize"] == 0
    bench.engine.step()
    assert device.counts - before == {"replay": 2, "synchronize": 1}
    bench.drain()
    assert (device.counts - before)["replay"] == len(alone.ids) == 12

    leaving = bench.generate([7, 7], 50)
    bench.engine.step()
    leaving.is_cancelled = True
    bench.drain()
    assert bench.engine.blocks.num_used == 0
    in_its_place = bench.generate([4, 5, 6], 9)
    bench.drain()
    assert in_its_place.ids == alone.ids[:9]


def test_a_seed_gives_the_tokens_that_it_gives_on_onnx_runtime(captured, eyes_repository):
    found = []
    for bench in (captured[0], Bench(eyes_repository)):
        sampling = Sampling(2.0, top_k=100, top_p=0.95, seed=2**63 + 5, presence_penalty=1)
        found.append(bench.generate([1, 2, 3], 30, sampling=sampling))
        bench.drain()
    assert found[0].ids == found[1].ids


def test_nan_ends_its_own_request_and_leaves_nothing_in_the_cache(captured):
    bench, _ = captured
    expected = bench.generate([1, 2], 10)
    bench.drain()
    poisoned = bench.generate([1] * 9, 10, np.full((4, tiny.WIDTH), np.nan, np.float32))
    beside = bench.generate([1, 2], 10)
    bench.drain()
    later = [bench.generate([1, 2], 10) for _ in range(3)]
    bench.drain()
    assert (poisoned.results, [type(e) for e in poisoned.errors]) == ([], [NotFinite])
    assert [one.ids for one in (beside, *later)] == [expected.ids] * 4


def test_the_last_survivor_moves_down_to_the_smallest_bucket_of_slots(tiny_export):
    with pretend_gpu(repository := tiny_export("tensorrt")):
        bench = Bench(repository, max_batch_sequences=4)
    alone = bench.generate([9, 8], 12)
    bench.drain()
    survivor = [bench.generate([9, 8], count) for count in (2, 2, 2, 12)][-1]
    for _ in range(5):
        bench.engine.step()
    assert list(bench.engine.runner.decoder._cache.batch_index_of.values()) == [0]
    bench.drain()
    assert survivor.ids == alone.ids
    assert not bench.engine.runner.decoder._cache.tensors[:, :, :, : tiny.CONTEXT].any()


def test_image_batches_of_every_size_equal_transformers(repository, oracle):
    with pretend_gpu(repository):
        encode, project = (
            loader(repository).stage_graphs(role)
            for role in (layout.VISION_ENCODER, layout.PROJECTION)
        )
    pixels = np.concatenate([oracle.pixels(picture).numpy() for picture in parity.PICTURES])
    rows = np.stack([oracle.image_rows(picture) for picture in parity.PICTURES])
    for count in range(layout.MAX_BATCH_IMAGES, 0, -1):
        chosen = np.arange(count, 2 * count) % len(pixels)
        assert error(project(encode(pixels[chosen])), rows[chosen]) <= 1e-4


@given(
    st.integers(1, 300), st.integers(2, 5000), st.integers(1, 3000), st.integers(1, 99), st.data()
)
def test_every_shape_holds_its_step_and_fits_its_profile(lines, context, tokens, head, data):
    spec = LanguageSpec(9, context, 3 * head, 1, 3, head, None, [])
    shapes = StepShapes(spec, Settings.of(max_batch_sequences=lines, max_batch_tokens=tokens))

    def up_to(most):
        return data.draw(st.integers(1, most))

    end, some, rows = up_to(context), up_to(lines), up_to(shapes.max_chunk_len)
    few, short = up_to(shapes.max_prompts), up_to(shapes.max_prompt_len)
    decode, prompts = shapes.decode(some, end), shapes.prompts(few, short)
    chunk = shapes.chunk(rows, end, up_to(rows))
    assert {decode, prompts} <= set(shapes.fixed())
    assert (
        min(decode.batch_size - some, decode.past - end, chunk.seq_len - rows, chunk.past - end)
        >= 0
    )
    assert min(prompts.batch_size - few, prompts.seq_len - short) >= 0
    for shape in (decode, prompts, chunk, *(tuned for _, tuned, _ in shapes.profiles())):
        least, _, most = map(shapes.sizes, shapes.profiles()[shape.kind])
        assert all(least[name] <= size <= most[name] for name, size in shapes.sizes(shape).items())
        assert shape.past <= shapes.spare_position < shapes.capacity
    assert 2 * spec.width * shapes.capacity % 256 == 0


@pytest.mark.parametrize("drafts", [0, 5])
def test_prefixes_and_drafts_beside_steps_in_flight(repository, eyes_repository, drafts):
    def answers(bench):
        asked = []
        for n in range(6):
            asked.append(bench.generate([*range(70 if n % 3 else 20), n], 40 - 6 * n))
            for _ in range(3):
                bench.engine.step()
        bench.drain()
        return [one.ids for one in asked]

    with pretend_gpu(repository):
        bench = Bench(repository, max_batch_sequences=4, max_batch_tokens=32, draft_tokens=drafts)
    assert answers(bench) == answers(Bench(eyes_repository, prefix_cache_bytes=0, draft_tokens=0))
    # On slots, the short prompts are not worth it.
    short = 16 if bench.engine.runner.info.paged else 0
    assert bench.engine.scheduler.num_reused == 3 * 64 + 2 * short
    assert (bench.engine.counters.accepted_tokens > 0) == (drafts > 0)
