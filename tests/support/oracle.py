"""What transformers answers, in fp32."""

import numpy as np
import torch
import transformers

from triptych_export.families.blip2 import reference as blip2_reference
from triptych_export.gate import reference
from triptych_export.sources import open_source

# GPT-2's id for a lone NUL byte, which no prompt here has.
PLACEHOLDER = 188


class Oracle:
    def __init__(self, source):
        opened = open_source(str(source))
        checkpoint = opened.language_model.checkpoint
        self.bridge = getattr(opened, "bridge", None)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
        self.model = reference.language_model(checkpoint)
        self.blip2 = self.bridge and blip2_reference.blip2(self.bridge, self.model, PLACEHOLDER)

    def pixels(self, image):
        return blip2_reference.pixel_values(self.bridge, [image])

    def inputs(self, text, image):
        ids = self.tokenizer.encode(text or "")
        if image is None:
            return self.model, {"input_ids": torch.tensor([ids])}
        ids = [PLACEHOLDER] * self.blip2.config.num_query_tokens + [
            self.tokenizer.bos_token_id,
            *ids,
        ]
        return self.blip2, {"input_ids": torch.tensor([ids]), "pixel_values": self.pixels(image)}

    @torch.no_grad()
    def generate(self, text=None, image=None, max_tokens=16, **options):
        model, inputs = self.inputs(text, image)
        ids = inputs["input_ids"]
        output = model.generate(
            **inputs,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=self.model.config.eos_token_id,
            pad_token_id=self.tokenizer.eos_token_id,
            **options,
        )
        new = output[0, ids.shape[1] :].tolist()
        return self.tokenizer.decode(new, skip_special_tokens=True), new

    @torch.no_grad()
    def _forward(self, text, image):
        model, inputs = self.inputs(text, image)
        output = model(**inputs, output_hidden_states=True)
        return output if image is None else output.language_model_outputs

    def hidden(self, text=None, image=None):
        return self._forward(text, image).hidden_states[-1][0].numpy()

    def logprobs(self, text=None, image=None):
        return self._forward(text, image).logits[0].log_softmax(-1).numpy()

    @torch.no_grad()
    def image_rows(self, image):
        return blip2_reference.image_rows(self.blip2, self.pixels(image))[0].numpy()


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
