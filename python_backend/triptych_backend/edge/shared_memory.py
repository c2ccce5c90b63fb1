"""Making sure that a response will fit in /dev/shm before it is sent.

Triton counts a final response as sent even when there was no space for it. No error can follow, and
the caller would wait for ever.
"""

import shutil

import numpy as np
import triton_python_backend_utils as pb_utils

from triptych_contract.errors import InternalError

# No larger than an error message, for which there is no better way out either.
_SMALL_BYTES = 4096
# Other stages grow their pools at the same time.
_MARGIN_BYTES = 256 * 2**20


def reserve(size: int) -> None:
    if size <= _SMALL_BYTES or shutil.disk_usage("/dev/shm").free > size + _MARGIN_BYTES:
        return
    # Triton does not say how much of this stage's pool is free. But a request to no model takes its
    # bytes from that pool, growing it if need be, and hands them back when it is refused.
    filler = pb_utils.Tensor("filler", np.zeros(size + _SMALL_BYTES, np.uint8))
    request = pb_utils.InferenceRequest(
        model_name="(no model)", requested_output_names=[], inputs=[filler]
    )
    try:
        message = request.exec().error().message()
    except pb_utils.TritonModelException as error:
        message = str(error)
    if "shared memory" in message:
        raise InternalError(
            f"the response ({size} bytes) does not fit in /dev/shm; "
            "ask for less at a time, or enlarge it (Docker: --shm-size)"
        )
