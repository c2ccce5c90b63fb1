"""Lowering a network to the operators that ONNX Runtime has fast CPU kernels for."""

import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, fx, nn

from triptych_contract.errors import TriptychError
from triptych_export.graphs.int8 import Int8, balance, quantise
from triptych_export.graphs.tracing import trace
from triptych_export.graphs.writer import MICROSOFT, GraphWriter, Shape
from triptych_export.progress import track
from triptych_export.weights import Network
from triptych_models import ops

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level for integer arithmetic.


def write_graph(
    network: Network[nn.Module],
    path: Path,
    inputs: Mapping[str, tuple[npt.DTypeLike, Shape]],
    outputs: Mapping[str, Shape],
    int8: Int8 | None,
) -> None:
    """`inputs` are named as in the module's `forward`; `outputs` are in its order."""
    nodes = list(trace(network.module).nodes)
    values: dict[fx.Node, Any] = {}
    with GraphWriter(path) as writer:
        lowering = _Lowering(network, writer, int8)
        for node in track(nodes, f"Writing {path.name} ({int8.label if int8 else 'fp32'})"):
            args: Any = fx.map_arg(node.args, values.__getitem__)
            if node.op == "placeholder":
                values[node] = writer.input(str(node.target), *inputs[str(node.target)])
            elif node.op == "call_module":
                values[node] = lowering.lower(node, args)
            elif node.target is operator.add:
                values[node] = writer.node("Add", *args)
            elif node.op == "output":
                results = args[0] if isinstance(args[0], tuple) else args
                for (name, shape), value in zip(outputs.items(), results, strict=True):
                    writer.output(name, shape, value)
            else:
                raise NotImplementedError(f"no CPU lowering for {node.format_node()}")
        if int8 and not lowering.num_quantised:
            raise TriptychError(f"int8 was asked for, but {path.stem} has no layer to quantise")


class _Lowering:
    """One method for each leaf module. Each takes the node, the module and its inputs' names."""

    def __init__(self, network: Network[nn.Module], writer: GraphWriter, int8: Int8 | None) -> None:
        self.network = network
        self.writer = writer
        self.int8 = int8
        self.num_quantised = 0
        # Norms whose output is already divided by these factors, for the layers that read it.
        self.balanced: dict[fx.Node, Tensor] = {}
        self.rules: dict[type[nn.Module], Callable[..., Any]] = {
            nn.Embedding: self.embedding,
            nn.LayerNorm: self.layer_norm,
            nn.Linear: self.linear,
            ops.Activation: self.activation,
            ops.Attention: self.attention,
            ops.CausalAttention: self.causal_attention,
            ops.LearnedRows: self.learned_rows,
            ops.OutputHead: self.output_head,
            ops.Patches: self.patches,
        }

    def lower(self, node: fx.Node, args: tuple[str, ...]) -> Any:
        leaf = self.leaf(node)
        return self.rules[type(leaf)](node, leaf, *args)

    def leaf(self, node: fx.Node) -> nn.Module:
        return self.network.module.get_submodule(str(node.target))

    def read(self, node: fx.Node, parameter: str) -> Tensor:
        return self.network.weight(f"{node.target}.{parameter}")

    def put(self, node: fx.Node, name: str, tensor: Tensor | None = None) -> str:
        """Store a tensor under the node's name; by default, its parameter of that name."""
        tensor = self.read(node, name) if tensor is None else tensor
        return self.writer.weight(f"{node.target}.{name}", tensor.numpy())

    def embedding(self, node: fx.Node, _: nn.Embedding, ids: str) -> str:
        return self.writer.node("Gather", self.put(node, "weight"), ids)

    def layer_norm(self, node: fx.Node, norm: nn.LayerNorm, x: str) -> str:
        scale, shift = self.read(node, "weight"), self.read(node, "bias")
        readers = list(node.users)
        if self.int8 and all(
            one.op == "call_module" and isinstance(self.leaf(one), nn.Linear) for one in readers
        ):
            weights = torch.cat([self.read(one, "weight") for one in readers])
            factors = self.balanced[node] = balance(
                self.int8.sizes[str(readers[0].target)], weights
            )
            scale, shift = scale / factors, shift / factors
        affine = self.put(node, "weight", scale), self.put(node, "bias", shift)
        return self.writer.node("LayerNormalization", x, *affine, epsilon=float(norm.eps))

    def linear(self, node: fx.Node, _: nn.Linear, x: str) -> str:
        weight, bias = self.read(node, "weight"), self.read(node, "bias")
        block = self.int8.block_for(str(node.target), weight.shape[1]) if self.int8 else None
        if (factors := self.balanced.get(node.all_input_nodes[0])) is not None:
            weight = weight * factors
        elif self.int8 and block:
            factors = balance(self.int8.sizes[str(node.target)], weight)
            x = self.writer.node("Mul", x, self.put(node, "balance", 1 / factors))
            weight = weight * factors
        if block:
            return self.int8_product(node, block, x, weight, bias)
        product = self.writer.node("MatMul", x, self.put(node, "weight", weight.T))
        return self.writer.node("Add", product, self.put(node, "bias", bias))

    def int8_product(self, node: fx.Node, block: int, x: str, weight: Tensor, bias: Tensor) -> str:
        outs, channels = weight.shape
        codes, scales = quantise(weight, block)
        self.num_quantised += 1
        stored = self.put(node, "codes", codes), self.put(node, "scales", scales)
        return self.writer.node(
            "MatMulNBits",
            *(x, *stored, "", "", self.put(node, "bias", bias)),
            domain=MICROSOFT,
            K=channels,
            N=outs,
            bits=8,
            block_size=block,
            accuracy_level=_INT8_ACTIVATIONS,
        )

    def output_head(
        self, node: fx.Node, head: ops.OutputHead, x: str, logit_rows: str
    ) -> tuple[str, str]:
        add, eps = self.writer.node, float(head.norm.eps)
        affine = self.put(node, "norm.weight"), self.put(node, "norm.bias")
        hidden = add("LayerNormalization", x, *affine, epsilon=eps)
        chosen = add("Gather", hidden, logit_rows)
        weight = self.read(node, "vocab.weight")
        if not self.int8 or not (block := self.int8.block_for(str(node.target), weight.shape[1])):
            return hidden, add("MatMul", chosen, self.put(node, "vocab.weight", weight.T))

        # Plain int8 ruins GPT-2 here: its logits are small differences on top of a large part that
        # all tokens share. So only the differences are quantised, with the norm's scale and shift
        # folded in. The shared part is added back in fp32, because a repetition penalty multiplies
        # the logit and so depends on it.
        mean = weight.mean(0)
        weight = weight - mean
        bias = weight @ self.read(node, "norm.bias")
        weight *= self.read(node, "norm.weight")
        factors = balance(self.int8.sizes[str(node.target)], weight)
        scale = self.put(node, "balance", 1 / factors)
        normal = add("LayerNormalization", add("Gather", x, logit_rows), scale, epsilon=eps)
        differences = self.int8_product(node, block, normal, weight.mul_(factors), bias)
        shared = add("MatMul", chosen, self.put(node, "mean", mean[:, None]))
        return hidden, add("Add", differences, shared)

    def activation(self, _: fx.Node, activation: ops.Activation, x: str) -> str:
        add = self.writer.node
        if activation.kind == "silu":
            return add("Mul", x, add("Sigmoid", x))
        if activation.kind == "gelu_tanh":
            return add("FastGelu", x, domain=MICROSOFT)
        return add({"gelu": "Gelu", "relu": "Relu", "tanh": "Tanh"}[activation.kind], x)

    def attention(self, _: fx.Node, op: ops.Attention, q: str, k: str, v: str) -> str:
        return self.writer.node(
            "MultiHeadAttention", q, k, v, domain=MICROSOFT, num_heads=op.heads, scale=op.scale
        )

    def causal_attention(self, _: fx.Node, op: ops.CausalAttention, qkv: str) -> str:
        """Packed rows go onto the grid that `OnnxDecoder` describes, and come back packed."""
        writer = self.writer
        size = op.head_size + -op.head_size % 8  # The kernel takes only multiples of 8.
        qkv = self.resize_heads(qkv, 3 * op.heads, size - op.head_size)
        shape = ("lines", op.heads, "capacity", size)
        halves = (2 * op.layer, 2 * op.layer + 1)
        grid = writer.node("Gather", qkv, writer.input("cell_rows", np.int64, ("lines", "columns")))
        mixed = writer.node(
            "GroupQueryAttention",
            *(grid, "", ""),
            *(writer.input(f"cache.{index}", np.float32, shape) for index in halves),
            writer.input("last_positions", np.int32, ("lines",)),
            writer.input("longest", np.int32, ()),
            *[""] * 9,
            writer.input("new_rows", np.int32, ("lines",)),
            more_outputs=[writer.output(f"updated_cache.{index}", shape) for index in halves],
            domain=MICROSOFT,
            num_heads=op.heads,
            kv_num_heads=op.heads,
            scale=op.scale,
        )
        packed = writer.node("GatherND", mixed, writer.input("row_cells", np.int64, ("rows", 2)))
        return self.resize_heads(packed, op.heads, op.head_size - size)

    def resize_heads(self, x: str, heads: int, change: int) -> str:
        """Add zero channels to each head of x [rows, width], or drop its last ones."""
        if not change:
            return x
        add, constant = self.writer.node, self.writer.constant
        split = add("Reshape", x, constant(0, heads, -1))
        return add("Reshape", add("Pad", split, constant(0, 0, 0, 0, 0, change)), constant(0, -1))

    def learned_rows(self, node: fx.Node, _: ops.LearnedRows, like: str) -> str:
        return self.for_each_item(self.put(node, "weight"), like)

    def patches(self, node: fx.Node, op: ops.Patches, pixels: str) -> str:
        add = self.writer.node
        kernel = self.put(node, "conv.weight"), self.put(node, "conv.bias")
        planes = add("Conv", pixels, *kernel, strides=list(op.conv.stride))
        rows = add(
            "Transpose", add("Reshape", planes, self.writer.constant(0, 0, -1)), perm=[0, 2, 1]
        )
        first = self.for_each_item(self.put(node, "class_token"), pixels)
        return add("Add", add("Concat", first, rows, axis=1), self.put(node, "positions"))

    def for_each_item(self, rows: str, like: str) -> str:
        add = self.writer.node
        shape = add("Concat", add("Shape", like, end=1), self.writer.constant(1, 1), axis=0)
        return add("Expand", rows, shape)
