"""Lowering rotary positions and the causal flow's attention, in standard operators."""

from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto
from torch import fx

from triptych_backend.runtime.grids import MASKED
from triptych_models.layers import ops, rotary

if TYPE_CHECKING:
    from triptych_export.lowering.base import Lowering


def angles(
    graph: "Lowering", node: fx.Node, op: rotary.Angles, positions: str | None = None
) -> tuple[str, ...]:
    add = graph.writer.node
    if positions is None:
        cos, sin = op()
        return graph.put(node, "cos", cos), graph.put(node, "sin", sin)
    places = add("Cast", positions, to=TensorProto.FLOAT)
    places = add("Unsqueeze", places, graph.writer.constant(-3, -2, -1))
    turns = add("Mul", places, graph.put(node, "frequencies", op.frequencies))
    return add("Cos", turns), add("Sin", turns)


def rotate(
    graph: "Lowering", _: fx.Node, op: rotary.Rotate, x: str, cos_sin: tuple[str, str]
) -> str:
    add, constant = graph.writer.node, graph.writer.constant
    cos, sin = cos_sin
    head_axis = graph.token_axes
    unchanged = [0] * head_axis
    heads = add("Reshape", graph.wide(x), constant(*unchanged, -1, 2, op.head_size // 2))
    some = graph.slice(heads, 0, op.turned, axis=head_axis)
    rest = graph.slice(heads, op.turned, 2**31 - 1, axis=head_axis)
    partners = add("Gather", some, constant(1, 0), axis=head_axis + 1)
    turned = add("Add", add("Mul", some, cos), add("Mul", partners, sin))
    return add("Reshape", add("Concat", turned, rest, axis=head_axis), constant(*unchanged, -1))


def flow_attention(graph: "Lowering", node: fx.Node, op: ops.FlowAttention, qkv: str) -> str:
    add, constant = graph.writer.node, graph.writer.constant
    heads = add("Reshape", graph.wide(qkv), constant(0, 0, op.heads + 2 * op.kv_heads, -1))
    shared = op.heads + np.arange(op.heads) // (op.heads // op.kv_heads)
    q, k, v = (
        add("Reshape", add("Gather", heads, constant(*places), axis=2), constant(0, 0, -1))
        for places in (range(op.heads), shared, shared + op.kv_heads)
    )
    if op not in graph.masks:
        graph.masks[op] = graph.put(node, "mask", op.mask.clamp(min=MASKED)[None, None])
    return graph.attention(node, op, q, k, v, graph.masks[op])
