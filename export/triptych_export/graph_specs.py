"""The names, types and shapes of each graph's tensors."""

import numpy as np
from torch import nn

from triptych_contract import layout
from triptych_contract.runtimes import RuntimeSpec
from triptych_export.language_models import LanguageModel
from triptych_export.lowering.description import GraphSpec, Inputs
from triptych_export.lowering.writer import Shape
from triptych_export.towers import VisionTower
from triptych_export.weights import Network

# The stored names of the batch's dimension and of the sequence's.
GRID = ("lines", "columns")


def language_graphs(model: LanguageModel, runtime: RuntimeSpec) -> list[GraphSpec]:
    """ONNX Runtime takes a decoder's tokens packed end to end, and TensorRT on a grid."""
    spec = model.spec
    packed = not runtime.uses_gpu
    token_axes, integers = (("rows",), np.int64) if packed else (GRID, np.int32)
    inputs: Inputs = {
        "embeds": (np.float32, (*token_axes, spec.width)),
        "logit_rows": (integers, ("logit_rows",)),
    }
    outputs = {"hidden": (*token_axes, spec.width), "logits": ("logit_rows", spec.vocab_size)}
    if not model.encoder:
        inputs["positions"] = integers, token_axes
        return [GraphSpec("language_model", model.network, inputs, outputs)]
    inputs |= {
        "distances": (np.int32, (*GRID, "others")),
        "own_mask": (np.float32, mask_shape("columns", "others")),
        "source_mask": (np.float32, mask_shape("columns", "others" if packed else "past")),
    }
    read: Inputs = {
        "embeds": (np.float32, (*GRID, spec.width)),
        "distances": (np.int32, (1, "columns", "columns")),
        "mask": (np.float32, mask_shape("columns", "columns")),
    }
    made = [(*GRID, spec.width), (*GRID, 2 * spec.layers * spec.num_kv_heads * spec.head_size)]
    return [
        GraphSpec("language_model", model.network, inputs, outputs),
        grid_graph("source_encoder", model.encoder, read, *made),
    ]


def tower_graph(tower: VisionTower) -> GraphSpec:
    side = tower.pixels.size
    return image_graph("vision_tower", tower.network, (3, side, side), tower_features(tower))


def tower_features(tower: VisionTower) -> Shape:
    return tower.network.module.patches.positions.shape[1:]


def text_inputs(mask_axis: str = "columns") -> Inputs:
    """Of a network that reads padded texts whole. With queries before them, the axis is `rows`."""
    return {
        "ids": (np.int32, GRID),
        "positions": (np.int32, ("columns",)),
        "mask": (np.float32, mask_shape(mask_axis, mask_axis)),
    }


def mask_shape(rows: str, others: str) -> Shape:
    return "lines", 1, rows, others


def image_graph(name: str, network: Network[nn.Module], takes: Shape, gives: Shape) -> GraphSpec:
    source, result = layout.IMAGE_GRAPH_TENSORS[name]
    inputs = {source: (np.float32, ("images", *takes))}
    return GraphSpec(name, network, inputs, {result: ("images", *gives)})


def grid_graph(name: str, network: Network[nn.Module], inputs: Inputs, *gives: Shape) -> GraphSpec:
    outputs = dict(zip(layout.GRID_GRAPH_OUTPUTS[name], gives, strict=True))
    return GraphSpec(name, network, inputs, outputs)
