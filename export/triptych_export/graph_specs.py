"""The names, types and shapes of each graph's tensors."""

import numpy as np
from torch import nn

from triptych_contract import layout
from triptych_contract.runtimes import RuntimeSpec
from triptych_export.bridge.stored import Bridge
from triptych_export.families.blip2 import Matching
from triptych_export.families.deepseek.opening import PageReader
from triptych_export.families.language_models import LanguageModel
from triptych_export.families.towers import VisionTower
from triptych_export.lowering.description import GraphSpec, Inputs
from triptych_export.lowering.writer import Shape
from triptych_export.weights import Network

_GRID = ("lines", "columns")


def language_graphs(model: LanguageModel, runtime: RuntimeSpec) -> list[GraphSpec]:
    """ONNX Runtime takes a decoder's rows packed end to end, and TensorRT on a grid."""
    spec, packed = model.spec, not runtime.uses_gpu
    rows, integers = (("rows",), np.int64) if packed else (_GRID, np.int32)
    inputs: Inputs = {
        "embeds": (np.float32, (*rows, spec.width)),
        "logit_rows": (integers, ("logit_rows",)),
    }
    outputs = {"hidden": (*rows, spec.width), "logits": ("logit_rows", spec.vocab_size)}
    if not model.encoder:
        inputs["positions"] = integers, rows
        return [GraphSpec("language_model", model.network, inputs, outputs)]
    inputs |= {
        "distances": (np.int32, (*_GRID, "others")),
        "own_mask": (np.float32, _mask("columns", "others")),
        "source_mask": (np.float32, _mask("columns", "others" if packed else "past")),
    }
    read: Inputs = {
        "embeds": (np.float32, (*_GRID, spec.width)),
        "distances": (np.int32, (1, "columns", "columns")),
        "mask": (np.float32, _mask("columns", "columns")),
    }
    made = [(*_GRID, spec.width), (*_GRID, 2 * spec.layers * spec.num_kv_heads * spec.head_size)]
    return [
        GraphSpec("language_model", model.network, inputs, outputs),
        _on_a_grid("source_encoder", model.encoder, read, *made),
    ]


def tower_graph(tower: VisionTower) -> GraphSpec:
    side = tower.pixels.size
    return _on_images("vision_tower", tower.network, (3, side, side), _features(tower))


def bridge_graphs(bridge: Bridge) -> list[GraphSpec]:
    queries = bridge.qformer.module.queries.weight.shape[1:]
    rows = queries[0], bridge.language_model.spec.width
    return [
        _on_images("qformer", bridge.qformer, _features(bridge.tower), queries),
        _on_images("projection", bridge.projection, queries, rows),
    ]


def page_graphs(reader: PageReader) -> list[GraphSpec]:
    networks, width, found = reader.networks, reader.spec.query_width, []
    for tower, flow in layout.PAGE_GRAPHS.values():
        config = networks[tower].module.config
        pixels, rows = (3, config.input_size, config.input_size), (config.num_rows, width)
        found.append(_on_images(tower, networks[tower], pixels, rows))
        found.append(_on_images(flow, networks[flow], rows, rows))
    projection = networks["projection"]
    gives = "separated_rows", projection.module.linear.out_features
    return [*found, _on_images("projection", projection, ("rows", width), gives)]


def matching_graphs(matching: Matching) -> list[GraphSpec]:
    features, config = _features(matching.tower), matching.config
    queries, width = config.num_query_tokens, config.image_text_hidden_size
    words: Inputs = {"ids": (np.int32, _GRID), "positions": (np.int32, ("columns",))}
    both: Inputs = {
        "mask": (np.float32, _mask("rows", "rows")),
        "features": (np.float32, (1, *features)),
    }
    tensors: dict[str, tuple[Inputs, Shape]] = {
        "image_branch": ({"features": (np.float32, ("lines", *features))}, (queries, width)),
        "text_branch": (words | {"mask": (np.float32, _mask("columns", "columns"))}, (1, width)),
        "matcher": (words | both, (queries, 2)),
    }
    return [
        _on_a_grid(name, matching.networks[name], inputs, ("lines", *output))
        for name, (inputs, output) in tensors.items()
    ]


def _features(tower: VisionTower) -> Shape:
    return tower.network.module.patches.positions.shape[1:]


def _mask(rows: str, others: str) -> Shape:
    return "lines", 1, rows, others


def _on_images(name: str, network: Network[nn.Module], takes: Shape, gives: Shape) -> GraphSpec:
    source, result = layout.IMAGE_GRAPH_TENSORS[name]
    inputs = {source: (np.float32, ("images", *takes))}
    return GraphSpec(name, network, inputs, {result: ("images", *gives)})


def _on_a_grid(name: str, network: Network[nn.Module], inputs: Inputs, *gives: Shape) -> GraphSpec:
    outputs = dict(zip(layout.GRID_GRAPH_OUTPUTS[name], gives, strict=True))
    return GraphSpec(name, network, inputs, outputs)
