"""SmolVLM and SigLIP in a library, driven by lines of JSON. It runs in the peer's own environment.

image_models.py KIND SOURCE VARIANT THREADS        answer lines of [files, options]

Each has a library's best case: the clients' pictures come as one batch, with no server.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image

QUESTION = "Describe this image."
CAPTION_TOKENS = 32


class TransformersCaptions:
    def __init__(self, source: str, variant: str) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(source)
        self._model = self._load(source, variant)

    def _load(self, source: str, variant: str) -> Any:
        return transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=variant)

    def __call__(self, files: Sequence[str], detail: str) -> int:
        """Gives the number of tokens read and written."""
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        self._processor.image_processor.do_image_splitting = detail == "high"
        inputs = self._processor(
            text=[prompt] * len(files),
            images=[[Image.open(file)] for file in files],
            return_tensors="pt",
        )
        ids = self._model.generate(
            **inputs, min_new_tokens=CAPTION_TOKENS, max_new_tokens=CAPTION_TOKENS, do_sample=False
        )
        return int(ids.numel())


class OpenVinoCaptions(TransformersCaptions):
    def _load(self, source: str, variant: str) -> Any:
        """`variant` is the folder of the converted model."""
        from optimum.intel import OVModelForVisualCausalLM

        if not os.path.isdir(variant):
            OVModelForVisualCausalLM.from_pretrained(
                source, export=True, load_in_8bit=True, compile=False
            ).save_pretrained(variant)
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        return OVModelForVisualCausalLM.from_pretrained(variant, ov_config=threads)


class TransformersVectors:
    def __init__(self, source: str, variant: str) -> None:
        self._processor: Any = transformers.AutoImageProcessor.from_pretrained(source)
        self._model: Any = transformers.AutoModel.from_pretrained(source, dtype=variant)

    def __call__(self, files: Sequence[str], detail: str) -> int:
        """Gives the number of vectors."""
        count = 0
        for first in range(0, len(files), 8):
            images = [Image.open(file) for file in files[first : first + 8]]
            pixels = self._processor(images, return_tensors="pt")["pixel_values"]
            count += len(self._model.get_image_features(pixels).pooler_output)
        return count


if __name__ == "__main__":
    kind, source, variant, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    with os.fdopen(os.dup(1), "w") as answers, torch.no_grad():
        os.dup2(2, 1)  # Libraries print.
        peer = globals()[kind](source, variant)
        for arguments in map(json.loads, sys.stdin):
            start = time.perf_counter()
            count = peer(*arguments)
            print(json.dumps([count, time.perf_counter() - start]), file=answers, flush=True)
