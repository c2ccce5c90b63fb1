"""The Python client, over gRPC."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, BinaryIO, Self, TypeAlias

import grpc
import numpy as np
import numpy.typing as npt
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triptych.results import Classification, Encoding, Generation, ModelInfo, Ranked
from triptych.wire import as_list, make_request, read_response
from triptych_contract import layout, tensors
from triptych_contract.errors import InternalError, InvalidRequest, TriptychError, from_wire

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "str | os.PathLike[str] | bytes | BinaryIO | Image"
Prompt: TypeAlias = str | Sequence[int] | None

_GENERATE = tensors.GENERATE_INPUTS + tensors.image_tensor_inputs(None)
_ENCODE = tensors.ENCODE_INPUTS + tensors.image_tensor_inputs(None)
# Triton's own refusals carry no code on a stream, and none of our words.
_TRITON_REFUSALS = ("unexpected", "unknown model")


class Client:
    """Safe to share between threads. Keyword `options` are the models' inputs, by name."""

    def __init__(self, url: str = "localhost:8001", timeout_s: float | None = None) -> None:
        self._url = url
        self._timeout_s = timeout_s
        unlimited = [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]
        local = url.startswith(("localhost:", "127.", "[::1]:"))
        options = [*unlimited, ("grpc.enable_http_proxy", int(not local))]
        self._channel = grpc.insecure_channel(url, options)
        self._open_stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open_stub = None
        self._channel.close()

    @property
    def _stub(self) -> Any:
        if self._open_stub is None:
            raise TriptychError("the client is closed")
        return self._open_stub

    def generate(
        self, model: str, prompt: Prompt = None, *, image: "Picture | None" = None, **options: Any
    ) -> Generation:
        """`prompt` is text or token ids. `image` is a path, bytes, a file or a PIL image."""
        if options.pop("stream", False):
            raise InvalidRequest("generate gives one answer; call stream for pieces")
        with closing(self._pieces(model, prompt, {"image": image, **options})) as pieces:
            (answer,) = pieces
        return answer

    def stream(
        self, model: str, prompt: Prompt = None, *, image: "Picture | None" = None, **options: Any
    ) -> Generator[Generation, None, None]:
        """Like `generate`, in pieces. Leaving the loop early cancels the request."""
        return self._pieces(model, prompt, {**options, "image": image, "stream": True})

    def embed(
        self,
        model: str,
        texts: str | Iterable[str] | None = None,
        *,
        image: "Picture | Iterable[Picture] | None" = None,
        **options: Any,
    ) -> npt.NDArray[np.float32]:
        """[items, width]. With both texts and images, item i is image i with text i."""
        return self.encode(model, texts, image=image, **{"task": "embed", **options}).output

    def classify(
        self,
        model: str,
        texts: str | Iterable[str] | None = None,
        *,
        image: "Picture | Iterable[Picture] | None" = None,
        **options: Any,
    ) -> list[Classification]:
        """One for each item, or with a token classifier for each token. `text_pair` makes pairs."""
        if options.get("text_pair") is not None:
            options = {"task": "classify", **options}
        # With `activation` and no task, the server takes whichever head the checkpoint has.
        if options.get("activation") is None:
            options = {**options, "activation": True}
        return Classification.read(self.encode(model, texts, image=image, **options))

    def score(
        self,
        model: str,
        queries: str | Iterable[str] | None,
        documents: str | Iterable[str],
        *,
        image: "Picture | Iterable[Picture] | None" = None,
        **options: Any,
    ) -> npt.NDArray[np.float32]:
        """[documents]: one query against them all, or query i against document i."""
        options = {**options, "task": "score", "text_pair": documents}
        return self.encode(model, queries, image=image, **options).output[:, 0]

    def rerank(
        self,
        model: str,
        query: str | None,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        **options: Any,
    ) -> list[Ranked]:
        """Best first; equal scores keep their order."""
        if top_n is not None and top_n < 1:
            raise InvalidRequest(f"top_n must be at least 1, not {top_n}")
        texts = as_list(documents)
        scores = self.score(model, query, texts, **options).tolist() if texts else []
        ranked = [Ranked(index, scores[index], text) for index, text in enumerate(texts)]
        return sorted(ranked, key=lambda one: -one.score)[:top_n]

    def encode(
        self,
        model: str,
        texts: str | Iterable[str] | None = None,
        *,
        image: "Picture | Iterable[Picture] | None" = None,
        **options: Any,
    ) -> Encoding:
        """Any task of `NAME_encode`, with all of its outputs."""
        values = {"text_input": texts, "image": image, **options}
        request = make_request(model + layout.ENCODE, _ENCODE, values)
        try:
            return Encoding.read(read_response(self._stub.ModelInfer(request, self._timeout_s)))
        except grpc.RpcError as error:
            raise self._explain(error.details(), error.code()) from None

    def models(self) -> list[ModelInfo]:
        """The exports that are ready, by name."""
        try:
            request = service_pb2.RepositoryIndexRequest(ready=True)
            ready = {
                one.name for one in self._stub.RepositoryIndex(request, self._timeout_s).models
            }
            found = []
            for name in sorted(
                n.removesuffix(layout.ENCODE) for n in ready if n.endswith(layout.ENCODE)
            ):
                outputs = []
                if sees := name + layout.PREPROCESS in ready:
                    request = service_pb2.ModelMetadataRequest(name=name + layout.PREPROCESS)
                    outputs = self._stub.ModelMetadata(request, self._timeout_s).outputs
                pages = any(one.name == layout.PAGE.name for one in outputs)
                found.append(ModelInfo(name, name in ready, sees, pages))
        except grpc.RpcError as error:
            raise self._explain(error.details(), error.code()) from None
        return found

    def _pieces(
        self, model: str, prompt: Prompt, options: dict[str, Any]
    ) -> Generator[Generation, None, None]:
        name = "text_input" if isinstance(prompt, str | bytes) else "input_ids"
        request = make_request(model, _GENERATE, {name: prompt, **options})
        call = self._stub.ModelStreamInfer(iter([request]), self._timeout_s)
        finished = False
        try:
            for response in call:
                if response.error_message:
                    raise self._explain(response.error_message, None)
                piece = Generation.read(read_response(response.infer_response))
                finished = bool(piece.finish_reason)
                yield piece
        except grpc.RpcError as error:
            if not finished:
                raise self._explain(error.details(), error.code()) from None
        finally:
            call.cancel()
        if not finished:
            raise InternalError("the server ended the stream before the answer was complete")

    def _explain(self, message: str, code: Any) -> TriptychError:
        if ours := from_wire(message):
            return ours
        if code == grpc.StatusCode.UNAVAILABLE:
            return TriptychError(
                f"no server answers at {self._url}; is `triptych serve` running, and is that its "
                f"gRPC port? ({message})"
            )
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return TriptychError(f"there was no answer within {self._timeout_s} s")
        if code == grpc.StatusCode.INVALID_ARGUMENT or any(w in message for w in _TRITON_REFUSALS):
            return InvalidRequest(message)
        return InternalError(message)
