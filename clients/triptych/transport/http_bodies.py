"""gRPC's messages as the bodies of Triton's HTTP routes, and their answers as arrays."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.utils import deserialize_bytes_tensor

from triptych.results import Outputs
from triptych.transport.connection import explain
from triptych.wire import read_tensor
from triptych_contract.errors import InvalidRequest
from triptych_contract.tensors import GENERATE_OUTPUTS, NUMPY_TYPES

_HEADER_LENGTH = "Inference-Header-Content-Length"
_OUTPUTS = {spec.name: spec for spec in GENERATE_OUTPUTS}


def infer_body(request: Any) -> dict[str, Any]:
    """The tensors follow their JSON description as bytes, and come back the same way."""
    inputs = [
        {
            "name": one.name,
            "datatype": one.datatype,
            "shape": list(one.shape),
            "parameters": {"binary_data_size": len(raw)},
        }
        for one, raw in zip(request.inputs, request.raw_input_contents, strict=True)
    ]
    parameters = {"binary_data_output": True, **_parameters(request)}
    header = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    content = b"".join([header, *request.raw_input_contents])
    return {"content": content, "headers": {_HEADER_LENGTH: str(len(header))}}


def read_infer(body: bytes, headers: Mapping[str, str]) -> Outputs:
    at, outputs = int(headers.get(_HEADER_LENGTH, len(body))), {}
    for one in json.loads(body[:at])["outputs"]:
        end = at + one.get("parameters", {}).get("binary_data_size", 0)
        outputs[one["name"]] = read_tensor(body[at:end], one["datatype"], one["shape"])
        at = end
    return outputs


def generate_body(request: Any) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for one, raw in zip(request.inputs, request.raw_input_contents, strict=True):
        if one.datatype == "BYTES":
            values[one.name] = [_as_text(one.name, item) for item in deserialize_bytes_tensor(raw)]
            continue
        array = read_tensor(raw, one.datatype, [-1])
        if not np.isfinite(array).all():
            raise InvalidRequest(f"{one.name} holds NaN or infinity")
        values[one.name] = array.tolist()
    return {"content": json.dumps(values | _parameters(request)).encode()}


def _parameters(request: Any) -> dict[str, str]:
    return {key: value.string_param for key, value in request.parameters.items()}


def _as_text(name: str, value: bytes) -> str:
    if name == "image" and not value.isascii():
        return base64.b64encode(value).decode()
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name} is not UTF-8 (at byte {error.start})") from None


class Events:
    """Reads the events of `/generate_stream`. Triton flattens every tensor there."""

    def __init__(self, request: Any) -> None:
        raw = dict(
            zip((one.name for one in request.inputs), request.raw_input_contents, strict=True)
        )
        self._num_top = int.from_bytes(raw.get("top_logprobs", b""), "little")

    def read(self, data: str) -> Outputs:
        event = json.loads(data)
        if "error" in event:
            raise explain(str(event["error"]))
        return {
            name: np.array(event[name], NUMPY_TYPES[spec.datatype]).reshape(
                (-1, self._num_top)[: len(spec.dims)]
            )
            for name, spec in _OUTPUTS.items()
            if name in event
        }
