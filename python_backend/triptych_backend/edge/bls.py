"""Calling another model of the same server, through Business Logic Scripting."""

import triton_python_backend_utils as pb_utils

from triptych_backend.arrays import Tensors
from triptych_backend.edge.convert import make_tensors, read_tensors
from triptych_contract import layout
from triptych_contract.errors import InternalError, RequestError, from_wire
from triptych_contract.manifest import Manifest


class Caller:
    def __init__(self, manifest: Manifest) -> None:
        self._name = manifest.name
        self._ensembles = {ensemble.role: ensemble for ensemble in layout.ensembles(manifest)}

    def __call__(self, role: str, inputs: Tensors) -> Tensors:
        ensemble = self._ensembles[role]
        request = pb_utils.InferenceRequest(
            model_name=self._name + role,
            requested_output_names=[spec.name for spec in ensemble.outputs],
            inputs=make_tensors(inputs),
        )
        decoupled = any(step.role == layout.LANGUAGE_MODEL for step in ensemble.steps)
        outputs: Tensors = {}
        # Read to the end, even after an error, so that Triton can free the request.
        for response in list(request.exec(decoupled=True)) if decoupled else [request.exec()]:
            if response.has_error():
                raise _recover(response.error().message())
            outputs |= read_tensors(response.output_tensors())
        return outputs


def _recover(message: str) -> RequestError:
    return from_wire(message) or InternalError(message)
