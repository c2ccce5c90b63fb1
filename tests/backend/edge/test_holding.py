import random
import weakref
from types import SimpleNamespace

from triptych_backend.edge import holding


class Responses:
    pass


def test_responses_outlive_the_receiving_thread_within_bounded_memory(monkeypatch):
    clock, draw, alive, ages = SimpleNamespace(now=0.0), random.Random(0), {}, []
    clock.monotonic, clock.sleep = lambda: clock.now, lambda s: setattr(clock, "now", clock.now + s)
    monkeypatch.setattr(holding, "time", clock)
    holder, waits = holding.Holder(capacity_bytes=100_000, least_s=1), 0

    def freed(index, since):
        ages.append(clock.now - since)
        del alive[index]

    for index in range(2000):
        clock.sleep(draw.choice([0, 0.125, 0.5]))
        responses, start = Responses(), clock.now
        alive[index] = draw.choices([10, 30_000, 200_000], [80, 15, 5])[0]
        weakref.finalize(responses, freed, index, start)
        holder.hold(responses, alive[index])
        del responses
        waits += clock.now > start
        assert sum(alive.values()) <= 100_000
    assert min(ages) >= 1
    assert 50 < waits < 200
    holder.close()
    assert not alive
