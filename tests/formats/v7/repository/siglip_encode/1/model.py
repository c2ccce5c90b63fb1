from triptych_backend.edge.models import ImageEncoder

TritonPythonModel = ImageEncoder
