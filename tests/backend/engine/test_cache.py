"""The KV cache, through each runtime's runner."""

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tiny
from support.oracle import Oracle, error
from support.pretend_gpu import pretend_gpu
from support.stepping import loader
from triptych_backend.runtime import memory
from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.cache_ops import ReleaseSlot, blocks_for
from triptych_backend.runtime.cores import usable_cores
from triptych_backend.runtime.onnx.kv_cache import KvCache
from triptych_backend.runtime.sampling import SamplingBatch
from triptych_contract.manifest import LanguageSpec
from triptych_contract.settings import LANGUAGE_MODELS_VARIABLE

SLOTS = 12


@pytest.fixture(
    scope="module",
    params=["onnxruntime", "torch", pytest.param("tensorrt", marks=pytest.mark.slow)],
)
def runner(request, tiny_export):
    repository = tiny_export(request.param)
    with pretend_gpu(repository):
        return loader(
            repository, max_batch_sequences=SLOTS, max_batch_tokens=4 * tiny.CONTEXT
        ).runner()


@pytest.fixture(scope="module")
def oracle(tiny_gpt2):
    return Oracle(tiny_gpt2)


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.integers(0, SLOTS - 1), st.integers(1, tiny.CONTEXT), min_size=1, max_size=5
    ),
    st.integers(0, 2**32),
)
def test_any_interleaving_of_chunks_in_used_slots_equals_transformers(
    runner, oracle, lengths, seed
):
    random = np.random.default_rng(seed)
    texts = {slot: "".join(random.choice(list("abc xyz"), n)) for slot, n in lengths.items()}
    ids = {slot: oracle.tokenizer.encode(text) for slot, text in texts.items()}
    done, hidden = dict.fromkeys(ids, 0), {slot: [] for slot in ids}
    tables = random.permutation(SLOTS * blocks_for(tiny.CONTEXT)).reshape(SLOTS, -1)
    while left := [slot for slot in ids if done[slot] < len(ids[slot])]:
        slots = random.permutation(left)[: random.integers(1, 5)].tolist()
        chunks = [ids[s][done[s] :][: random.choice([1, 1, 2, 9, 70, 128])] for s in slots]
        counts = np.array(list(map(len, chunks)), np.int32)
        wanted = random.integers(0, counts + 1).astype(np.int32)
        positions = [done[s] + np.arange(n) for s, n in zip(slots, counts, strict=True)]
        batch = ForwardBatch(
            token_ids=np.concatenate(chunks, dtype=np.int32),
            positions=np.concatenate(positions, dtype=np.int32),
            query_starts=np.cumsum([0, *counts], dtype=np.int32),
            seq_indices=np.array(slots, np.int32),
            block_tables=tables[slots].astype(np.int32),
            num_logits=wanted,
            num_hidden=counts,
        )
        runner.forward(batch)
        rows = list(range(wanted.sum()))
        output = runner.sample(SamplingBatch(rows=rows, kept_rows=rows))()
        head = oracle.model.lm_head.weight.detach().numpy()
        logits = output.hidden[batch.last_tokens(wanted)] @ head.T
        assert output.finite == [True] * len(slots)
        assert (logits[rows, output.tokens] >= logits.max(1) - 1e-4).all()
        if rows:
            np.testing.assert_allclose(output.logits, logits, atol=1e-4)
        for slot, states in zip(slots, np.split(output.hidden, counts.cumsum()), strict=False):
            hidden[slot].append(states)
            done[slot] += len(states)
            # Ending at once leaves holes among the live lines, for a device's cache to close.
            if done[slot] == len(ids[slot]):
                runner.update_cache([ReleaseSlot(slot)])
    for slot, text in texts.items():
        assert error(np.concatenate(hidden[slot]), oracle.hidden(text)) <= 1e-4


def test_only_written_rows_take_memory_and_release_returns_all_but_a_spare_amount():
    def resident_mb():
        return psutil.Process().memory_info().rss / 2**20

    start = resident_mb()
    cache = KvCache(LanguageSpec(1, 1024, 768, 12, 12, 64, None, []), slots=8, capacity=1279)
    cache.tensors[:, 2:5, :, :1000] = 1
    cache.lengths[2:5] = [1000] * 3
    full = resident_mb()
    assert 200 < full - start < 240  # Of 720 MB of addresses. 72 MB may be spare.

    cache.release(2)
    assert full - resident_mb() < 5
    cache.release(3)
    assert 65 < full - resident_mb() < 80

    cache.lengths[3] = 10  # In use again, so its pages stay and the other slot's go.
    cache.release(4)
    assert full - resident_mb() > 130
    assert cache.tensors[:, 3, :, :1000].all()


def test_a_containers_cpu_quota_limits_the_threads(tmp_path):
    free = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == free
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1


@pytest.mark.parametrize(
    ("limit", "stat", "key"),
    [
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ],
)
def test_a_containers_memory_limit_bounds_what_is_free(tmp_path, limit, stat, key):
    (tmp_path / "memory").mkdir()
    (tmp_path / stat).write_text(f"file 500\n{key} 300\n{key}_huge 70\n")
    (tmp_path / limit).write_text("max\n")
    assert memory.free_host_bytes(tmp_path) > 2**20
    (tmp_path / limit).write_text("1000\n")
    assert memory.free_host_bytes(tmp_path) == 700


@pytest.mark.parametrize(
    ("available", "models", "changes", "tokens"),
    [
        (1600, 1, {}, 1600),
        (1600, 2, {"language_instances": 2}, 400),
        (1, 1, {}, tiny.CONTEXT),
        (10**9, 1, {"max_batch_sequences": 3}, 3 * tiny.CONTEXT),
        (1, 1, {"cache_tokens": 4800}, 4800),
    ],
)
def test_the_cache_takes_its_share(
    words_repository, monkeypatch, available, models, changes, tokens
):
    monkeypatch.setenv(LANGUAGE_MODELS_VARIABLE, str(models))
    export = loader(words_repository, **changes).export
    assert memory.cache_blocks(export, 1, available) == blocks_for(tokens)
