"""The task `describe`. It is answered at once, however full the queue is.

A stored config cannot say as much: that of an older format lacks the facts, and `serve` may
override some of them.
"""

import json
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from triptych_backend.arrays import strings
from triptych_backend.edge.convert import make_tensors
from triptych_contract.identity import DESCRIBE


def asks_for_description(request: Any) -> bool:
    inputs = request.inputs()
    if len(inputs) != 1 or inputs[0].name() != "task":
        return False
    return bool(inputs[0].as_numpy().tolist() == [DESCRIBE.encode()])


def send_description(request: Any, description: Mapping[str, Any]) -> None:
    outputs = make_tensors({"labels": strings([json.dumps(description)])})
    request.get_response_sender().send(
        pb_utils.InferenceResponse(output_tensors=outputs),
        flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    )
