"""Loading an export's modules."""

from collections.abc import Sequence

import numpy as np

from triptych_backend.runtime.device.graph import DeviceGraph
from triptych_backend.runtime.device.hardware import on_the_device
from triptych_backend.runtime.device.slot_decoder import DeviceSlotDecoder
from triptych_backend.runtime.protocol import EncoderRunner, Export, Graph, GridGraph, ModelRunner
from triptych_backend.runtime.slots import SlotRunner
from triptych_backend.runtime.torch.encoder import TorchEncoder
from triptych_backend.runtime.torch.graphs import TorchGridGraph, TorchImageNetwork
from triptych_backend.runtime.torch.paged_network import PagedNetwork
from triptych_backend.runtime.torch.paged_runner import PagedRunner
from triptych_backend.runtime.torch.slot_network import TorchSlotNetwork
from triptych_contract import layout
from triptych_contract.layout import MODULE_SUFFIX
from triptych_contract.runtimes import TORCH


class TorchRuntime:
    spec = TORCH

    def load_runner(self, export: Export) -> ModelRunner:
        path = export.path("language_model", MODULE_SUFFIX)
        with on_the_device(export) as device:
            if export.language_model.reads_source:
                encoder = TorchGridGraph(export.path("source_encoder", MODULE_SUFFIX), device)
                decoder = DeviceSlotDecoder(TorchSlotNetwork(path, device), export, device, encoder)
                return SlotRunner(decoder)
            network = PagedNetwork(path, device)
            table = device.upload(np.load(path.with_name(layout.TOKEN_EMBEDDINGS_FILE)))
            table = table.to(network.types.stream)
            return PagedRunner(network, table, export, device)

    def load_chain(self, export: Export, graphs: Sequence[str], item_shape: Sequence[int]) -> Graph:
        with on_the_device(export) as device:
            networks = [
                TorchImageNetwork(export.path(one, MODULE_SUFFIX), device) for one in graphs
            ]
            return DeviceGraph(networks, item_shape, device, layout.max_batch(export.manifest))

    def load_grid_graph(self, export: Export, graph: str) -> GridGraph:
        with on_the_device(export) as device:
            return TorchGridGraph(export.path(graph, MODULE_SUFFIX), device)

    def load_encoder(self, export: Export) -> EncoderRunner:
        with on_the_device(export) as device:
            return TorchEncoder(export, device)
