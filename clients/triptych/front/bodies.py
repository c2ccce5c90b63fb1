"""Checking a request's JSON, and writing it again.

Triton's parser recurses as deep as the JSON goes, and allocates whatever a shape asks for. So it
is given only what was understood here: no repeated key, and no field that was not checked.
"""

import math
import zlib
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from triptych.front.refusal import invalid, too_large
from triptych_contract.errors import quote
from triptych_contract.hang_ups import TICKET_PARAMETER

Parsed = TypeVar("Parsed")
# Takes the JSON, the number of bytes of binary tensors that follow it, and the request's ticket.
Check: TypeAlias = Callable[[bytes, int, str], bytes]

# Each takes Triton 16 bytes however short it is written, and takes this check more.
MAX_JSON_VALUES = 2**22
_MAX_FIELDS = 128
_MAX_RANK = 8
_ELEMENT_BYTES = {
    "BOOL": 1,
    "BYTES": 4,  # The least: a string's length comes before it.
    "BF16": 2,
    **{f"FP{8 * size}": size for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": size for kind in ("INT", "UINT") for size in (1, 2, 4, 8)},
}

Scalar: TypeAlias = str | bool | int | float
Name: TypeAlias = Annotated[str, Meta(max_length=256)]
Size: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Offset: TypeAlias = Annotated[int, Meta(ge=0, lt=2**48)]
Parameters: TypeAlias = Annotated[dict[Name, Scalar], Meta(max_length=_MAX_FIELDS)]
Fields: TypeAlias = Annotated[dict[Name, Raw], Meta(max_length=_MAX_FIELDS)]


class _SharedMemory(Struct, omit_defaults=True):
    shared_memory_region: Name | None = None
    shared_memory_offset: Offset | None = None
    shared_memory_byte_size: Offset | None = None


class _InputParameters(_SharedMemory):
    binary_data_size: Size | None = None


class _Input(Struct, omit_defaults=True):
    name: Name
    datatype: Name
    shape: Annotated[list[Size], Meta(max_length=_MAX_RANK)]
    parameters: _InputParameters | None = None
    data: Raw = Raw(b"[]")


class _OutputParameters(_SharedMemory, forbid_unknown_fields=True):
    """There is no `classification`: asked of an empty output, it crashes Triton."""

    binary_data: bool | None = None


class _Output(Struct, omit_defaults=True):
    name: Name
    parameters: _OutputParameters | None = None


class _Infer(Struct, omit_defaults=True):
    inputs: Annotated[list[_Input], Meta(max_length=_MAX_FIELDS)]
    outputs: Annotated[list[_Output], Meta(max_length=_MAX_FIELDS)] | None = None
    parameters: Parameters = {}
    id: Annotated[str, Meta(max_length=4096)] | None = None


class _Index(Struct):
    ready: bool = False


class _Region(Struct, omit_defaults=True):
    """In system memory it has a `key`, and in a GPU's a `raw_handle`."""

    byte_size: Offset
    key: Name | None = None
    offset: Offset | None = None
    raw_handle: dict[Literal["b64"], Name] | None = None
    device_id: Size | None = None


def _data_decoder(rank: int) -> Decoder[list[Any]]:
    """A tensor's data may be flat, or nested as deep as its shape."""
    kind: Any = list[Scalar]
    for _ in range(1, rank):
        kind = list[Scalar | kind]
    return Decoder(kind)


_INFER = Decoder(_Infer)
_INDEX = Decoder(_Index)
_REGION = Decoder(_Region)
_FIELDS: Decoder[dict[str, Any]] = Decoder(Fields)
_FLAT_VALUE: Decoder[object] = Decoder(Scalar | list[Scalar])
_DATA_BY_RANK = [_data_decoder(rank) for rank in range(_MAX_RANK + 1)]


def no_body(text: bytes, binary_bytes: int, ticket: str) -> bytes:
    return b""


def check_index(text: bytes, binary_bytes: int, ticket: str) -> bytes:
    return msgspec.json.encode(_parse(text or b"{}", _INDEX, "the body"))


def check_region(text: bytes, binary_bytes: int, ticket: str) -> bytes:
    return msgspec.json.encode(_parse(text, _REGION, "the body"))


def check_generate(text: bytes, binary_bytes: int, ticket: str) -> bytes:
    _check_value_count(text)
    fields = _flat_fields(text, "the body")
    fields[TICKET_PARAMETER] = ticket
    return msgspec.json.encode(fields)


def check_infer(text: bytes, binary_bytes: int, ticket: str) -> bytes:
    _check_value_count(text)
    request = _parse(text, _INFER, "the body")
    declared = sum(map(_check_input, request.inputs))
    if declared != binary_bytes:
        raise invalid(
            f"the inputs' binary_data_size add up to {declared}, and {binary_bytes} bytes follow "
            "the JSON, by Inference-Header-Content-Length"
        )
    request.parameters[TICKET_PARAMETER] = ticket
    return msgspec.json.encode(request)


def decompress(body: bytes, max_bytes: int) -> bytes:
    """gzip or deflate, whichever its header says."""
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)
    try:
        plain = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise invalid(f"the body is not compressed as its Content-Encoding says: {error}") from None
    if len(plain) > max_bytes:
        raise too_large(max_bytes)
    if not stream.eof or stream.unused_data:
        raise invalid("the body does not end where its compressed data ends")
    return plain


def _parse(text: bytes | Raw, decoder: Decoder[Parsed], what: str) -> Parsed:
    try:
        return decoder.decode(text)
    except RecursionError:
        raise invalid(f"{what} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(f"{what} cannot be read: {error}") from None


def _check_value_count(text: bytes) -> None:
    """Before any is parsed. Marks inside strings count too, so it errs high."""
    if len(text) > MAX_JSON_VALUES and sum(map(text.count, (b",", b"["))) > MAX_JSON_VALUES:
        raise invalid(
            f"JSON may hold {MAX_JSON_VALUES} values; send more as binary tensors, or over gRPC"
        )


def _flat_fields(text: bytes | Raw, what: str, outermost: bool = True) -> dict[str, Any]:
    """Each is a value or a flat list, which goes on as it was written."""
    fields = _parse(text, _FIELDS, what)
    for name, value in fields.items():
        if outermost and name == "parameters":
            fields[name] = _flat_fields(value, name, outermost=False)
        else:
            _parse(value, _FLAT_VALUE, quote(name))
    return fields


def _check_input(tensor: _Input) -> int:
    """Returns how many bytes of the binary data are this input's."""
    name = quote(tensor.name)
    count = math.prod(tensor.shape)
    if tensor.datatype not in _ELEMENT_BYTES:
        raise invalid(f"{name} has the unknown datatype {quote(tensor.datatype)}")
    parameters = tensor.parameters or _InputParameters()
    num_values = _count_values(tensor)
    size = parameters.binary_data_size
    if size is None and parameters.shared_memory_region is not None:
        size = parameters.shared_memory_byte_size or 0
    if size is None:
        if num_values != count:
            raise invalid(f"{name} has the shape {tensor.shape}, and {num_values} values")
        return 0
    least = count * _ELEMENT_BYTES[tensor.datatype]
    if size < least or (size > least and tensor.datatype != "BYTES"):
        raise invalid(f"{name} has the shape {tensor.shape}, and {size} bytes of {tensor.datatype}")
    return parameters.binary_data_size or 0


def _count_values(tensor: _Input) -> int:
    decoder = _DATA_BY_RANK[len(tensor.shape)]
    lists = [_parse(tensor.data, decoder, f"the data of {quote(tensor.name)}")]
    count = 0
    while lists:
        items = lists.pop()
        inner = [item for item in items if type(item) is list]
        count += len(items) - len(inner)
        lists += inner
    return count
