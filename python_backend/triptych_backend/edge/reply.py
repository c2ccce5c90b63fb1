"""Answering a request after `execute` has returned."""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from triptych_backend.arrays import Tensors
from triptych_backend.edge.convert import make_error, make_response
from triptych_backend.edge.shared_memory import make_room
from triptych_backend.stages.inputs import byte_size
from triptych_contract.errors import RequestError
from triptych_contract.tensors import TensorSpec

_log = logging.getLogger(__name__)


class TritonReply:
    """Keeps the response sender alone: holding the request would hold its shared memory."""

    def __init__(
        self, sender: Any, outputs: Mapping[str, TensorSpec], on_end: Callable[[], None]
    ) -> None:
        self._sender = sender
        self._outputs = outputs
        self._on_end = on_end
        self._lock = threading.Lock()

    def send(self, outputs: Tensors, final: bool = True) -> None:
        response = make_response(outputs, self._outputs)
        make_room(sum(map(byte_size, outputs.values())))
        self._send(response, final)

    def fail(self, error: RequestError) -> None:
        try:
            self._send(make_error(error), final=True)
        except Exception:
            _log.exception("an error could not be sent: %s", error)

    def cancelled(self) -> bool:
        # Triton frees what `is_cancelled` reads once the final response has gone.
        with self._lock:
            return self._sender is None or bool(self._sender.is_cancelled())

    def _send(self, response: Any, final: bool) -> None:
        with self._lock:
            if (sender := self._sender) is None:
                return
            if not final:
                sender.send(response)
                return
            self._sender = None
        self._on_end()
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
