"""Tiny random chat models that read images, and transformers' own way of using them."""

import numpy as np
import torch
import transformers
from PIL import Image

from support import tiny
from support.encoders import letter_tokenizer
from triptych_export.samples import drawings

IMAGE = {"type": "image"}
TILE = 32
# Wide, tall, and smaller than a tile.
PICTURES = [
    drawings.JUDGED[n]().resize(size) for n, size in enumerate([(150, 70), (45, 101), (20, 20)])
]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TOWER = {
    "image_size": TILE,
    "patch_size": 8,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def user(*parts):
    content = [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]
    return {"role": "user", "content": content}


def assistant(text):
    return user(text) | {"role": "assistant"}


def _llama(tokenizer):
    return transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=512,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=0,
    )


@torch.no_grad()
def _save(model, processor, folder):
    """With sharper attention, or a long prompt would average to one answer."""
    for name, parameter in tiny.redraw(model).named_parameters():
        if "vision" not in name and name.endswith("q_proj.weight"):
            parameter *= 3
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_idefics3(folder):
    tokenizer = tiny.byte_tokenizer()
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * TILE}, max_image_size={"longest_edge": TILE}
    )
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=_TEMPLATE
    )
    config = transformers.Idefics3Config(
        vision_config=_TOWER,
        text_config=_llama(tokenizer),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return _save(transformers.Idefics3ForConditionalGeneration(config), processor, folder)


def save_llava(folder):
    tokenizer = tiny.byte_fallback_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": TILE}, crop_size={"height": TILE, "width": TILE}
    )
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_TOWER),
        text_config=_llama(tokenizer),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return _save(transformers.LlavaForConditionalGeneration(config), processor, folder)


def save_instructblip(folder):
    tokenizer, letters = tiny.byte_fallback_tokenizer(), letter_tokenizer(segments=False)
    images = transformers.BlipImageProcessorPil(size={"height": TILE, "width": TILE})
    processor = transformers.InstructBlipProcessor(images, tokenizer, letters, num_query_tokens=4)
    qformer = {
        "vocab_size": len(letters),
        "hidden_size": 24,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "max_position_embeddings": 80,
    }
    config = transformers.InstructBlipConfig(
        vision_config=_TOWER,
        qformer_config=qformer,
        text_config=_llama(tokenizer),
        num_query_tokens=4,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return _save(transformers.InstructBlipForConditionalGeneration(config), processor, folder)


class Reference:
    def __init__(self, source):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model = load(source, dtype=torch.float32).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")

    def inputs(self, prompt, images=(), **options):
        """`prompt` is a text or a chat."""
        if not isinstance(prompt, str):
            prompt = self.processor.apply_chat_template(prompt, add_generation_prompt=True)
        images = list(images) or None
        return self.processor(images=images, text=prompt, return_tensors="pt", **options)

    @torch.no_grad()
    def generate(self, prompt, images=(), max_tokens=8, **options):
        """The number of the prompt's tokens, and the new ones."""
        inputs = self.inputs(prompt, images, **options)
        (ids,) = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False).tolist()
        length = inputs["input_ids"].shape[1]
        return length, ids[length:]

    @torch.no_grad()
    def hidden(self, prompt, images):
        output = self.model(**self.inputs(prompt, images), output_hidden_states=True)
        return getattr(output, "language_model_outputs", output).hidden_states[-1][0].numpy()


def answer_of(generation):
    return generation.num_input_tokens, generation.token_ids
