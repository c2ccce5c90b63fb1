"""A stage's own counts on Triton's metrics port. Triton's do not see work done after `execute`."""

import logging
import threading
from collections.abc import Callable

import triton_python_backend_utils as pb_utils

_log = logging.getLogger(__name__)
_INTERVAL_S = 0.2
_DESCRIPTIONS = {
    "unfinished_requests": "Requests accepted and not yet answered",
    "steps_total": "Forward steps of the language model or encoder",
    "rows_total": "Token and image rows that the language model or encoder has read",
    "padding_rows_total": "Rows of padding that the encoder has read beside them",
    "running_sequences": "Sequences that hold a cache slot",
    "waiting_sequences": "Sequences waiting for cache room",
    "reserved_cache_tokens": "Cache room promised to the running sequences",
    "image_cache_hits_total": "Images that did not need encoding again",
    "image_cache_misses_total": "Images that were encoded",
    "page_batches_total": "Batches of pages' tiles or views",
    "image_cache_bytes": "What the image cache holds",
}


class MetricsPublisher:
    """Each update is a round trip to Triton's process, so a thread sends changes now and then."""

    def __init__(self, model: str, read: Callable[[], dict[str, int]]) -> None:
        self._read = read
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="metrics", daemon=True)
        kinds = pb_utils.MetricFamily
        try:
            self._families = {
                name: pb_utils.MetricFamily(
                    name=f"triptych_{name}",
                    description=_DESCRIPTIONS[name],
                    kind=kinds.COUNTER if name.endswith("_total") else kinds.GAUGE,
                )
                for name in read()
            }
            self._metrics = {
                n: f.Metric(labels={"model": model}) for n, f in self._families.items()
            }
        except pb_utils.TritonModelException as error:  # As with --allow-metrics=false.
            _log.warning("%s publishes no metrics: %s", model, error)
            self._families, self._metrics = {}, {}
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        # Triton wants a family's metrics deleted before the family.
        self._metrics.clear()
        self._families.clear()

    def _loop(self) -> None:
        sent = dict.fromkeys(self._metrics, 0)
        while not self._stop.wait(_INTERVAL_S):
            values = self._read()
            for name, metric in self._metrics.items():
                if change := values[name] - sent[name]:
                    metric.increment(change)
                    sent[name] = values[name]
