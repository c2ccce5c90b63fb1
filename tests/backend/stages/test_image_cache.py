import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from triptych_backend.stages.image_cache import ImageCache

ROW_BYTES = 12


@given(
    st.integers(0, 5), st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=8), max_size=12)
)
def test_it_answers_as_the_graph_does_and_forgets_the_least_recently_used(capacity, batches):
    seen, recent, hits = [], [], 0

    def graph(batch):
        seen.extend(item[0] for item in batch)
        return [item.repeat(3) for item in batch]

    cache = ImageCache(graph, capacity * ROW_BYTES + 5)
    for items in batches:
        seen.clear()
        found = cache(np.array(items, np.float32)[:, None], [b""] * len(items))
        assert [rows.tolist() for rows in found] == [[n] * 3 for n in items]
        assert seen == [item for item in dict.fromkeys(items) if item not in recent]
        hits += len(items) - len(seen)
        recent = list(dict.fromkeys([*reversed(items), *recent]))[:capacity]
        assert cache.metrics()["image_cache_bytes"] == ROW_BYTES * len(recent)
    assert cache.metrics()["image_cache_hits_total"] == hits


def test_a_failure_is_not_remembered():
    results = [np.array([[np.nan]], np.float32), np.ones((1, 1), np.float32)]
    cache, image = ImageCache(lambda batch: results.pop(0), 100), np.zeros((1, 1), np.float32)
    assert [np.isfinite(cache(image, [b""])).all() for _ in range(3)] == [False, True, True]


def test_an_image_is_found_only_under_its_own_salt():
    cache, image = ImageCache(list, 100), np.zeros((1, 1), np.float32)
    for salt in (b"", b"a", b"b", b"a"):
        cache(image, [salt])
    assert cache.metrics()["image_cache_hits_total"] == 1
