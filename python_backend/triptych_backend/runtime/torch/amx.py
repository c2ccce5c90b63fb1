"""A vision tower in bf16 on the CPU, for an export whose other graphs run in ONNX Runtime.

ONNX Runtime has no bf16 products on x86. oneDNN, inside torch, runs them on Intel's AMX units.
"""

from pathlib import Path

import torch
from torch import Tensor, fx, nn

from triptych_backend.arrays import Floats
from triptych_backend.runtime.cores import usable_cores
from triptych_models import saved
from triptych_models.layers import ops
from triptych_models.tracing import trace

# oneDNN's name and algorithm for each activation that it can apply as it writes a product.
_POST_OPS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
# oneDNN chooses the weights' layout for about this many tokens. It is right for any number.
_USUAL_TOKENS = 1024
# More at once is slower, since the allocator then maps fresh pages for each activation.
_PIXELS_PER_RUN = 512 * 512


def can_use_amx() -> bool:
    """Whether the processor has it, and Linux lets this process use it."""
    return bool(torch.cpu._init_amx())


class AmxGraph:
    """Without AMX it computes in fp32, which is then faster than bf16, and no less exact."""

    def __init__(self, path: Path, threads: int | None) -> None:
        torch.set_num_threads(threads or usable_cores())
        module, _ = saved.load_weights(path, torch.device("cpu"))
        self._module = _with_packed_products(module.float()) if can_use_amx() else module.float()

    @torch.inference_mode()
    def __call__(self, batch: Floats) -> Floats:
        pixels = torch.tensor(batch)
        images_per_run = max(1, _PIXELS_PER_RUN // pixels[0, 0].numel())
        parts = [self._module(part).float() for part in pixels.split(images_per_run)]
        output: Floats = torch.cat(parts).numpy()
        return output


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, post_op: tuple[str, str]) -> None:
        super().__init__()
        weight = layer.weight.bfloat16()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
        self._bias = None if layer.bias is None else layer.bias.bfloat16()
        self._post_op = post_op

    def forward(self, x: Tensor) -> Tensor:
        name, algorithm = self._post_op
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.bfloat16(), self._weight, self._bias, name, [], algorithm
        )
        return product


def _with_packed_products(module: nn.Module) -> nn.Module:
    """The residual stream and the norms stay in fp32."""
    network = fx.GraphModule(module, trace(module))

    def leaf(node: fx.Node) -> nn.Module | None:
        return network.get_submodule(str(node.target)) if node.op == "call_module" else None

    for node in network.graph.nodes:
        layer = leaf(node)
        if not isinstance(layer, nn.Linear):
            continue
        post_op = ("none", "")
        reader, *other_readers = node.users
        activation = leaf(reader)
        is_activated = isinstance(activation, ops.Activation) and not other_readers
        if is_activated and activation and activation.kind in _POST_OPS:
            post_op = _POST_OPS[str(activation.kind)]
            network.add_submodule(str(reader.target), nn.Identity())
        network.add_submodule(str(node.target), _PackedLinear(layer, post_op))
    return network
