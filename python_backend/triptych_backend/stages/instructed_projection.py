"""`NAME_projection` for InstructBLIP: a Q-Former that reads a text beside each image's features."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.inputs.request import Inputs
from triptych_backend.runtime.grids import padding_mask
from triptych_backend.runtime.loading import Loader
from triptych_contract import layout, tensors
from triptych_contract.errors import InvalidItem, NotFinite, RequestError


class InstructedProjectionStage:
    def __init__(self, loader: Loader) -> None:
        export = loader.export
        vision = export.manifest.vision
        assert vision
        assert vision.feature_rows
        self._vision = vision
        self._settings = export.settings
        self._graph = loader.grid_graph("instructed_qformer")
        path = layout.qformer_tokenizer_path(export.repository, export.manifest.name)
        self._tokenizer = Tokenizer.from_file(str(path))
        self._item_shape = (vision.feature_rows, vision.query_width)
        self.project(np.zeros(self._item_shape, np.float32), "")  # Warm before ready.

    def metrics(self) -> dict[str, int]:
        return {}

    def run(self, requests: Sequence[Tensors]) -> list[Tensors | RequestError]:
        return [self._answer(Inputs(request, self._settings)) for request in requests]

    def project(self, features: Floats, instruction: str) -> Floats:
        """One image's features -> the rows that the language model reads."""
        ids = self._tokenizer.encode(instruction).ids
        most = self._vision.instruction_tokens or 0
        if len(ids) > most:
            raise InvalidItem(
                f"the prompt makes {len(ids)} tokens for the Q-Former, which reads at most {most}; "
                "shorten it, or set truncate to a lower number"
            )
        inputs: Tensors = {
            "ids": np.array([ids], np.int32),
            "positions": np.arange(len(ids), dtype=np.int32),
            "mask": padding_mask([self._vision.rows_per_image + len(ids)]),
            layout.FEATURES: features[None],
        }
        rows: Floats = self._graph(inputs)[0][0]
        return rows

    def _answer(self, inputs: Inputs) -> Tensors:
        instructions = inputs.texts(tensors.INSTRUCTIONS.name, "max_items")
        features = inputs.floats(layout.FEATURES, (len(instructions), *self._item_shape))
        rows = np.stack(list(map(self.project, features, instructions)))
        if not np.isfinite(rows).all():
            raise NotFinite(f"{tensors.IMAGE_ROWS.name} came out as NaN or infinity")
        return {tensors.IMAGE_ROWS.name: rows}
