"""Writing an ONNX graph whose weights go straight to a file beside it, so no size is too large."""

from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft"
_OPSETS = {"": 21, MICROSOFT: 1}
_IR_VERSION = 10
_ALIGNMENT = 4096  # Lets a runtime map a weight instead of copying it.

Shape = Sequence[int | str]


class GraphWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._data_path = path.with_name(f"{path.name}.data")
        self._data = self._data_path.open("wb")
        self._graph = helper.make_graph([], path.stem, [], [])

    def __enter__(self) -> "GraphWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        self._data.close()
        if kind is None:
            opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
            model = helper.make_model(
                self._graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="triptych"
            )
            self._path.write_bytes(model.SerializeToString())

    def input(self, name: str, dtype: npt.DTypeLike, shape: Shape) -> str:
        """Declare an input. Declaring it again changes nothing."""
        if all(known.name != name for known in self._graph.input):
            self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, shape: Shape, value: str | None = None) -> str:
        """Declare a float output, renaming `value` to it if given."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [name if old == value else old for old in names]
        self._graph.output.append(_value_info(name, np.float32, shape))
        return name

    def constant(self, *values: int) -> str:
        name = f"constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def weight(self, name: str, array: npt.NDArray[Any]) -> str:
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        place = {
            "location": self._data_path.name,
            "offset": self._data.tell(),
            "length": array.nbytes,
        }
        self._data.write(np.ascontiguousarray(array).data)
        tensor = self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def node(
        self, op: str, *inputs: str, more_outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Add a node and return its first output."""
        name = f"{op}.{len(self._graph.node)}"
        node = helper.make_node(op, inputs, [name, *more_outputs], name, **attributes)
        self._graph.node.append(node)
        return name


def _value_info(name: str, dtype: npt.DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)
