"""The KV cache, through each runtime's decoder."""

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tiny
from support.oracle import Oracle, error
from support.pretend_gpu import pretend_gpu
from triptych_backend.runtime.cores import usable_cores
from triptych_backend.runtime.kv_cache import KvCache
from triptych_backend.runtime.loading import load_decoder
from triptych_backend.runtime.protocol import GREEDY, Segment
from triptych_contract.manifest import LanguageSpec, read_manifest
from triptych_contract.settings import Settings

SLOTS = 12


@pytest.fixture(scope="module", params=["onnxruntime", "torch", "tensorrt"])
def decoder(request, tiny_export):
    repository = tiny_export(request.param)
    with pretend_gpu(repository):
        manifest = read_manifest(repository, "eyes")
        return load_decoder(repository, manifest, Settings(max_batch_sequences=SLOTS))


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
    decoder, oracle, lengths, seed
):
    random = np.random.default_rng(seed)
    texts = {slot: "".join(random.choice(list("abc xyz"), n)) for slot, n in lengths.items()}
    ids = {slot: oracle.tokenizer.encode(text) for slot, text in texts.items()}
    done, hidden = dict.fromkeys(ids, 0), {slot: [] for slot in ids}
    while left := [slot for slot in ids if done[slot] < len(ids[slot])]:
        segments = []
        for slot in random.permutation(left)[: random.integers(1, 5)].tolist():
            chunk = ids[slot][done[slot] :][: random.choice([1, 1, 2, 9, 70, 128])]
            wanted = int(random.integers(0, len(chunk) + 1))
            segments.append(Segment(slot, done[slot], chunk, None, wanted, True, GREEDY))
            done[slot] += len(chunk)
        for segment, output in zip(segments, decoder.run(segments), strict=True):
            hidden[segment.slot].append(output.hidden)
            logits = output.hidden @ oracle.model.lm_head.weight.detach().numpy().T
            assert logits[-1, output.token] >= logits[-1].max() - 1e-4
            if segment.num_logits:
                np.testing.assert_allclose(output.logits, logits[-segment.num_logits :], atol=1e-4)
            # Ending at once leaves holes among the live lines, for a device's cache to close.
            if done[segment.slot] == len(ids[segment.slot]):
                decoder.release(segment.slot)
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
