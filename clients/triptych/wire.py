"""Python values to Triton's gRPC messages, and back."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor

from triptych.results import Outputs
from triptych_contract.errors import InvalidItem, InvalidRequest, quote
from triptych_contract.identity import EXPORT_ID
from triptych_contract.tensors import NUMPY_TYPES, TensorSpec

_ORIENTATION = 0x0112
_WORDS = {"BOOL": "true or false", "FP32": "numbers", "INT32": "32-bit integers"}


def make_request(model: str, specs: Sequence[TensorSpec], values: Mapping[str, Any]) -> Any:
    """Values that are None are left out."""
    known = {spec.name: spec for spec in specs}
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in values.items():
        if name == EXPORT_ID:
            require_export(request, value)
            continue
        if name not in known:
            raise InvalidRequest(f"{quote(name)} is not an input; these are: {', '.join(known)}")
        if value is None:
            continue
        spec = known[name]
        if spec.datatype == "BYTES":
            items = [to_bytes(name, item) for item in as_list(value)]
            shape: Sequence[int] = (len(items),)
            raw = b"".join(
                part for item in items for part in (len(item).to_bytes(4, "little"), item)
            )
        else:
            array = _to_array(spec, value)
            shape, raw = array.shape, array.tobytes()
        request.inputs.add(name=name, datatype=spec.datatype, shape=shape)
        request.raw_input_contents.append(raw)
    return request


def require_export(request: Any, export_id: str | None) -> None:
    """Has any other export refuse the request. With None, every export takes it."""
    if export_id is None:
        return
    if not isinstance(export_id, str):
        raise InvalidRequest(f"{EXPORT_ID} takes text, not {quote(export_id)}")
    request.parameters[EXPORT_ID].string_param = export_id


def read_response(response: Any) -> Outputs:
    return {
        tensor.name: read_tensor(raw, tensor.datatype, tensor.shape)
        for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def read_tensor(raw: bytes, datatype: str, shape: Sequence[int]) -> npt.NDArray[Any]:
    if datatype == "BYTES":
        array = np.array([item.decode() for item in deserialize_bytes_tensor(raw)], np.object_)
    else:
        array = np.frombuffer(raw, NUMPY_TYPES[datatype]).copy()
    return array.reshape(tuple(shape))


def as_list(value: Any) -> list[Any]:
    """A collection's items, or a single text or image as a list of one."""
    single = isinstance(value, str | bytes | bytearray | memoryview | io.IOBase)
    return [value] if single or not hasattr(value, "__iter__") else list(value)


def to_bytes(name: str, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if name == "image":
        return image_bytes(value)
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} takes text, not {quote(value)}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidItem(f"{name} is not valid Unicode (at character {error.start})") from None


def image_bytes(image: Any) -> bytes:
    if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):
        return image.encode()  # The server reads the first kind, and explains the others.
    try:
        if isinstance(image, str | os.PathLike):
            return Path(image).expanduser().read_bytes()
        if hasattr(image, "getexif"):
            return _save_pil_image(image)
        if isinstance(image, io.BufferedIOBase | io.RawIOBase):
            return image.read() or b""
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidItem(f"cannot read the image {quote(str(image), 200)}: {reason}") from None
    raise InvalidRequest(
        f"image takes a path, bytes, a binary file or a PIL image, not {quote(image)}"
    )


def _save_pil_image(image: Any) -> bytes:
    """Losslessly and unconverted, so that the server treats it as it would the file."""
    image.load()  # Some formats are turned upright, and lose the tag, only now.
    if image.mode in ("HSV", "YCbCr"):
        image = image.convert("RGB")
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    exif = type(image.getexif())()
    exif[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    file = io.BytesIO()
    image.save(file, kind, exif=exif, compress_level=1)
    return file.getvalue()


def _to_array(spec: TensorSpec, value: Any) -> npt.NDArray[Any]:
    """NumPy would wrap an integer that is too large and round a fraction, so both are refused."""
    dtype = np.dtype(NUMPY_TYPES[spec.datatype])
    wanted = _WORDS.get(spec.datatype, "an integer from 0 to 2**64 - 1")
    error = InvalidRequest(f"{spec.name} takes {wanted}, not {quote(value)}")
    try:
        given: npt.NDArray[Any] = np.atleast_1d(np.asarray(value))
    except ValueError:
        raise error from None
    if given.size and given.dtype.kind not in {"b": "b", "f": "iuf"}.get(dtype.kind, "iu"):
        raise error
    if given.size and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if int(given.min()) < limits.min or int(given.max()) > limits.max:
            raise error
    with np.errstate(over="ignore"):  # The server refuses the infinity by name.
        return given.astype(dtype)
