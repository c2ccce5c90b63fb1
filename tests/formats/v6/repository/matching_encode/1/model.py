from triptych_backend.edge.models import Matcher

TritonPythonModel = Matcher
