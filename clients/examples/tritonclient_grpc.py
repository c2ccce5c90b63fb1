"""Stream a completion and embed two texts with NVIDIA's own client, over gRPC.

python tritonclient_grpc.py [HOST:GRPC_PORT] [MODEL]
"""

import os
import queue
import sys
from typing import Any

import numpy as np
import tritonclient.grpc as triton

url, model = [*sys.argv[1:], *["localhost:8001", "starter"][len(sys.argv) - 1 :]]
key = {"triton-grpc-protocol-api-key": os.environ.get("TRIPTYCH_API_KEY", "none")}


def tensor(name: str, datatype: str, values: Any) -> Any:
    return triton.InferInput(name, list(values.shape), datatype).set_data_from_numpy(values)


with triton.InferenceServerClient(url) as client:
    # Generation answers in pieces, so it needs a stream.
    responses: queue.Queue[Any] = queue.Queue()
    client.start_stream(lambda result, error: responses.put(error or result), headers=key)
    prompt = tensor("text_input", "BYTES", np.array(["Once upon a time"], object))
    limit = tensor("max_tokens", "INT32", np.array([20], np.int32))
    client.async_stream_infer(model, [prompt, limit, tensor("stream", "BOOL", np.array([True]))])
    while True:
        response = responses.get()
        if isinstance(response, Exception):
            raise response
        print(response.as_numpy("text_output")[0].decode(), end="", flush=True)
        if response.as_numpy("finish_reason")[0]:
            break
    client.stop_stream()

    texts = tensor("text_input", "BYTES", np.array(["one", "two"], object))
    answer = client.infer(f"{model}_encode", [texts], headers=key)
    print("\nVectors:", answer.as_numpy("output").shape)
