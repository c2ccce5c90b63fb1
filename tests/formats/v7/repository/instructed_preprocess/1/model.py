from triptych_backend.edge.models import Preprocess

TritonPythonModel = Preprocess
