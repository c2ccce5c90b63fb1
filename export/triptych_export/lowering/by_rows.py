"""Products in int8 with one scale for each row and each output, as ONNX Runtime nodes."""

import numpy as np
from torch import Tensor

from triptych_export.lowering.writer import GraphWriter
from triptych_export.quantization.int8 import mix, mixer, quantise_rows

MICROSOFT = "com.microsoft"
_TINY = 1e-20


class RowProducts:
    """The kernel has one scale for all rows, so each is first brought to the same size.

    Products that read the same value share its rounding.
    """

    def __init__(self, writer: GraphWriter, mixed: bool) -> None:
        self._writer = writer
        self._mixed = mixed
        self._rounded: dict[str, list[str]] = {}

    def __call__(self, name: str, x: str, weight: Tensor, lopsided: bool = False) -> str:
        """x @ weight.T. A `lopsided` x has a range that is far from even about zero."""
        writer = self._writer
        add, step = writer.node, writer.scalar(1 / 127)
        middle = writer.inline(np.array(128, np.uint8))
        if x not in self._rounded:
            if self._mixed:
                unit, *ranges = self._mixed_rows(x, weight.shape[1])
            else:
                unit, *ranges = self._unit_rows(x, lopsided)
            self._rounded[x] = [add("QuantizeLinear", unit, step, middle), *ranges]
        rows, sizes, *centres = self._rounded[x]
        codes, scales = quantise_rows(mix(weight) if self._mixed else weight)
        stored = (
            writer.weight(f"{name}.codes", codes),
            step,
            writer.weight(f"{name}.scales", scales),
        )
        product = add("MatMulIntegerToFloat", rows, *stored, middle, domain=MICROSOFT)
        product = add("Mul", product, sizes)
        if not centres:
            return product
        sums = writer.weight(f"{name}.sums", codes.sum(0) * scales)
        return add("Add", product, add("Mul", *centres, sums))

    def _mixed_rows(self, x: str, channels: int) -> list[str]:
        writer, matrix = self._writer, mixer(channels)
        add = writer.node
        groups = add("Reshape", x, writer.constant(-1, len(matrix)))
        x = add("Reshape", add("MatMul", groups, writer.inline(matrix.numpy())), add("Shape", x))
        most = add("ReduceMax", add("Abs", x), writer.constant(-1))
        sizes = add("Add", most, writer.scalar(_TINY))
        return [add("Div", x, sizes), sizes]

    def _unit_rows(self, x: str, centred: bool) -> list[str]:
        """x's rows within -1 and 1; what each was divided by; if `centred`, what it lost before."""
        add, scalar, axis = self._writer.node, self._writer.scalar, self._writer.constant(-1)
        least, most, centres = add("ReduceMin", x, axis), add("ReduceMax", x, axis), []
        if centred:
            centres = [add("Mul", add("Add", least, most), scalar(0.5))]
            x, least, most = (add("Sub", one, *centres) for one in (x, least, most))
        sizes = add("Max", most, add("Neg", least), scalar(_TINY))
        return [add("Mul", x, add("Reciprocal", sizes)), sizes, *centres]
