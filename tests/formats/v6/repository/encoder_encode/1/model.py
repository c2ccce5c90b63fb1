from triptych_backend.edge.models import Encoder

TritonPythonModel = Encoder
