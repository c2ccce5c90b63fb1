from triptych_backend.edge.models import Projection

TritonPythonModel = Projection
