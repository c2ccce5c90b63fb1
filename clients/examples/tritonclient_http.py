"""Embed two texts with NVIDIA's own client, over HTTP. It has no call for /generate: see curl.sh.

pip install 'tritonclient[http]'; python tritonclient_http.py [HOST:HTTP_PORT] [MODEL]
"""

import os
import sys

import numpy as np
import tritonclient.http as triton

url, model = [*sys.argv[1:], *["localhost:8000", "starter"][len(sys.argv) - 1 :]]
key = {"Authorization": "Bearer " + os.environ.get("TRIPTYCH_API_KEY", "none")}

texts = triton.InferInput("text_input", [2], "BYTES")
texts.set_data_from_numpy(np.array(["one", "two"], object))
with triton.InferenceServerClient(url) as client:
    answer = client.infer(f"{model}_encode", [texts], headers=key)
    print("Vectors:", answer.as_numpy("output").shape)
