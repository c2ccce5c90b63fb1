from triptych_backend.edge.models import VisionEncoder

TritonPythonModel = VisionEncoder
