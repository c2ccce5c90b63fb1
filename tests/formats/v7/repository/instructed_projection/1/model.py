from triptych_backend.edge.models import InstructedProjection

TritonPythonModel = InstructedProjection
