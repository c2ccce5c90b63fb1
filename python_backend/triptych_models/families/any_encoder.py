"""Any text model of transformers, with nothing of ours for its architecture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

AUTO_CLASSES = {
    "AutoModel": None,
    "AutoModelForTextEncoding": None,
    "AutoModelForSequenceClassification": "classify",
    "AutoModelForTokenClassification": "token_classify",
}


class AnyEncoder(nn.Module):
    """Gives the body's last hidden states, and the logits if the model has a head.

    The model's own `forward` applies the head, so it may have any name, layers and pooling.
    """

    def __init__(
        self, model: Any, inputs: Sequence[str], has_head: bool, encoder_only: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self._encoder_only = encoder_only
        self.outputs = ("hidden", "logits") if has_head else ("hidden",)
        self.eval().requires_grad_(False)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments = dict(zip(self.inputs, tensors, strict=True))
        if len(self.outputs) == 1:
            return (
                (self.model.get_encoder() if self._encoder_only else self.model)(**arguments)[0],
            )
        states: list[Tensor] = []
        hook = self._body.register_forward_hook(lambda _, __, output: states.append(output[0]))
        try:
            logits = self.model(**arguments).logits
        finally:
            hook.remove()
        return states[0], logits

    @property
    def _body(self) -> nn.Module:
        """The first part that is itself a whole model, whatever it is called."""
        whole = [part for part in self.model.children() if hasattr(part, "base_model_prefix")]
        body: nn.Module = whole[0] if whole else self.model.base_model
        return body

    def round_products(self, dtype: torch.dtype, head_too: bool) -> None:
        """Put the linear layers in half precision. Under autocast, norms and softmax stay fp32."""
        body = {
            layer
            for name, layer in (self._body if len(self.outputs) > 1 else self.model).named_modules()
            if not name.startswith("pooler")
        }
        for layer in self.model.modules():
            if type(layer) is nn.Linear:
                if head_too or layer in body:
                    layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)
                else:
                    layer.__class__ = _WideLinear


class _WideLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.float(), self.weight, self.bias)
