"""Lowering the operations of `triptych_models.layers.planes`, in standard operators."""

from typing import TYPE_CHECKING

from torch import fx
from torch.nn import functional

from triptych_models.layers import planes

if TYPE_CHECKING:
    from triptych_export.lowering.base import Lowering

_SWAPPED = [0, 2, 1, 3, 4]


def convolution(graph: "Lowering", node: fx.Node, op: planes.Convolution, x: str) -> str:
    add, constant = graph.writer.node, graph.writer.constant
    x = graph.wide(x)
    if op.side:
        x = add("Reshape", add("Transpose", x, perm=[0, 2, 1]), constant(0, 0, op.side, op.side))
    kernel = [graph.put(node, name) for name, _ in op.named_parameters()]
    x = add("Conv", x, *kernel, strides=list(op.conv.stride), pads=list(op.conv.padding) * 2)
    return add("Transpose", add("Reshape", x, constant(0, 0, -1)), perm=[0, 2, 1])


def zero_row(graph: "Lowering", _: fx.Node, __: planes.ZeroRow, x: str) -> str:
    return graph.writer.node("Pad", graph.wide(x), graph.writer.constant(0, 0, 0, 0, 1, 0))


def attention(graph: "Lowering", node: fx.Node, op: planes.PlaneAttention, qkv: str) -> str:
    add, constant = graph.writer.node, graph.writer.constant
    qkv = graph.wide(qkv)
    span, heads, size = op.span, op.heads, op.head_size
    width = heads * size

    def shaped(x: str, *shape: int) -> str:
        return add("Reshape", x, constant(*shape))

    def biases(plane: str, name: str) -> str:
        """One product for each index along the plane's first axis."""
        table = graph.put(node, name, graph.read(node, name).mT / op.scale)
        products = add("MatMul", shaped(plane, -1, span, span * heads, size), table)
        return shaped(products, -1, span, span, heads, span)

    if op.window:
        qkv = add("Gather", qkv, graph.writer.inline(op.into_windows.numpy()), axis=1)
        qkv = shaped(qkv, -1, span**2, 3 * width)
    q, k, v = (graph.slice(qkv, n * width, (n + 1) * width, axis=2) for n in range(3))
    q = shaped(q, -1, span, span, heads, size)
    across = biases(add("Transpose", q, perm=_SWAPPED), "by_column")
    q = add("Concat", q, biases(q, "by_line"), add("Transpose", across, perm=_SWAPPED), axis=4)
    k = add("Pad", shaped(k, 0, 0, heads, size), constant(*[0] * 7, 2 * span))
    k = add("Add", k, graph.put(node, "places", functional.pad(op.places, (size, 0))))
    mixed = graph.attention(node, op, shaped(q, 0, span**2, -1), shaped(k, 0, 0, -1), v)
    if not op.window:
        return mixed
    mixed = shaped(graph.wide(mixed), -1, len(op.into_windows), width)
    return add("Gather", mixed, graph.writer.inline(op.from_windows.numpy()), axis=1)
