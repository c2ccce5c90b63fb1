"""Loading an export again in a server that is running."""

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triptych.transport.connection import Connection
from triptych_contract import layout
from triptych_contract.errors import TriptychError, quote

# Each comes after those that it calls.
_ROLES = (
    *(layout.PREPROCESS, layout.VISION_ENCODER, layout.PROJECTION, layout.POOLING),
    *(layout.IMAGE_PIPELINE, layout.LANGUAGE_MODEL, layout.TEXT_PIPELINE, layout.PIPELINE),
    layout.ENCODE,
)


def reload_export(url: str, name: str) -> None:
    """Triton starts each new stage before it stops the old one."""
    connection = Connection(url, None, None, {})
    options = [("grpc.enable_http_proxy", int(not connection.is_local))]
    with grpc.insecure_channel(url, options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        try:
            known = {
                one.name
                for one in stub.RepositoryIndex(service_pb2.RepositoryIndexRequest()).models
            }
            if name + layout.ENCODE not in known:
                raise TriptychError(f"the server's repositories have no export {quote(name)}")
            for model in (name + role for role in _ROLES if name + role in known):
                stub.RepositoryModelLoad(service_pb2.RepositoryModelLoadRequest(model_name=model))
        except grpc.RpcError as error:
            if "explicit model load" in error.details():
                raise TriptychError("the server must be started with --allow-reload") from None
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise connection.unreachable(error.details()) from None
            raise TriptychError(f"{name} was not wholly reloaded: {error.details()}") from None
