"""An encoder on torch, which is transformers' own model."""

import torch
from torch import Tensor

from triptych_backend.runtime.device.encoder import DeviceEncoder, Prepared
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.protocol import Export
from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import EncoderManifest
from triptych_contract.step_shapes import EncoderShapes
from triptych_models.families.any_encoder import AUTO_CLASSES, AnyEncoder
from triptych_models.saved import PRECISIONS


class TorchEncoder(DeviceEncoder):
    def __init__(self, export: Export, device: Device) -> None:
        import transformers

        manifest, settings = export.manifest, export.settings
        assert isinstance(manifest, EncoderManifest)
        spec, head = manifest.encoder, manifest.pooler.head
        context = EncoderShapes(manifest.language, settings).context
        super().__init__(spec, settings.batching.max_batch_sequences, context, device)
        folder = export.path("encoder", layout.CHECKPOINT_SUFFIX)
        transformers.utils.logging.disable_progress_bar()
        try:
            has_head = bool(AUTO_CLASSES[spec.auto_class])
            model = getattr(transformers, spec.auto_class).from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=spec.remote_code
            )
        except Exception as error:  # transformers has no one base class for its failures.
            raise TriptychError(
                f"cannot load {folder}; export the model again ({error})"
            ) from error
        self._module = AnyEncoder(model, spec.inputs, has_head, spec.encoder_only)
        self._dtype = PRECISIONS[manifest.quantization["encoder"].floats].products
        if self._dtype != torch.float32:
            self._module.round_products(self._dtype, head is not None and head.dtype == "model")
        self._module.to(device.where)

    def prepare(self, batch_size: int, length: int, keep: bool) -> Prepared:
        where = self._device.where
        half = self._dtype != torch.float32
        buffers = {
            name: torch.empty(batch_size, length, dtype=torch.int64, device=where)
            for name in self._module.inputs
        }

        def run() -> dict[str, Tensor]:
            dtype = self._dtype if half else None
            with torch.autocast(where.type, dtype, enabled=half, cache_enabled=False):
                return dict(zip(self._module.outputs, self._module(*buffers.values()), strict=True))

        return buffers, run
