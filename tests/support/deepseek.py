"""Tiny random Llama, Qwen2 and DeepSeek-OCR-2 checkpoints, and transformers' way of using them."""

import json
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.serving import together
from support.tiny import byte_tokenizer, redraw
from triptych_export import samples
from triptych_export.samples import drawings, pages

TILE, WIDTH = 96, 48
BOS, EOS, IMAGE, TD = 257, 258, 259, 260
SPECIALS = ["<pad>", "<bos>", "<eos>", "<image>", "<td>", "</td>", "<|ref|>", "<|grounding|>"]
# With 0, 6, 2 and 4 tiles.
PAGES = [
    pages.page(size, samples.prose()[200 * n :], drawings.JUDGED[n]())
    for n, size in enumerate([(87, 66), (155, 219), (240, 135), (125, 100)])
]
PROMPTS = ["<image>\nFree OCR.", "before <image> after", "no marker", "<bos><image><|grounding|>a"]
_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}


@torch.no_grad()
def _redrawn(model):
    """Sharper attention and larger inputs, or a long prompt would average to one answer."""
    for name, parameter in redraw(model).named_parameters():
        if "vision_tower" not in name and name.endswith(("q_proj.weight", "projector.weight")):
            parameter *= 3
        if name.endswith("language_model.embed_tokens.weight"):
            parameter *= 8
    return model


def save_llama(folder, kind="Llama", tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 256, "eos_token_id": 256}
    options = _DECODER | ids | {"max_position_embeddings": 160} | changes
    config = getattr(transformers, f"{kind}Config")(**options)
    _redrawn(getattr(transformers, f"{kind}ForCausalLM")(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def config(**sam):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "mlp_dim": 32}
    shapes = {"image_size": 128, "patch_size": 2, "window_size": 7, "global_attn_indexes": [1]}
    neck = {"output_channels": 8, "downsample_channels": [12, 32], "num_attention_heads": 2}
    flow = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    text = _DECODER | {
        "vocab_size": 264,
        "num_key_value_heads": 6,
        "max_position_embeddings": 1280,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "routed_scaling_factor": 1.5,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
    }
    vision = {"sam_config": sizes | shapes | neck | sam, "encoder_config": flow}
    return transformers.DeepseekOcr2Config(
        vision_config=vision, text_config=text, image_token_id=IMAGE
    )


def _image_processor():
    size = {"height": 128, "width": 128}
    return transformers.DeepseekOcr2ImageProcessorPil(size=size, tile_size=TILE)


def save_ocr(folder):
    """As `save_pretrained` leaves it: transformers' config, and the makers' names."""
    _redrawn(transformers.DeepseekOcr2ForConditionalGeneration(config())).save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    _image_processor().save_pretrained(folder)
    return folder


def in_the_makers_layout(source, folder):
    """With the wrong and missing sizes of the real file, and code that must not run."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("pre*", "generation*"))
    text = json.loads((source / "config.json").read_text())["text_config"]
    for key in ("mlp_layer_types", "rope_parameters", "head_dim", "model_type"):
        del text[key]
    values = {
        "model_type": "deepseek_vl_v2",
        "architectures": ["DeepseekOCR2ForCausalLM"],
        "auto_map": {"AutoConfig": "modeling.Config"},
        "language_config": text | {"first_k_dense_replace": 1, "use_mla": False, "v_head_dim": 0},
        "vision_config": {
            "mlp_ratio": 3.7,
            "width": {"sam_vit_b": {"downsample_channels": [1, 2]}},
        },
    }
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "modeling.py").write_text("raise SystemExit('remote code ran')")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    return folder


def with_transformers_names(source, folder):
    shutil.copytree(source, folder)
    save_file(Reference(source).model.state_dict(), folder / "model.safetensors")
    return folder


class Reference:
    def __init__(self, source):
        self.model = transformers.DeepseekOcr2ForConditionalGeneration.from_pretrained(source)
        self.tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))

    def inputs(self, text, page):
        text = text.removeprefix("<bos>")
        if page is None:
            return {"input_ids": torch.tensor([[BOS, *self.tokenizer.encode(text).ids]])}
        seen = _image_processor()([page], return_tensors="pt")
        rows = "<image>" * (144 * int(seen["num_local_patches"][0]) + 257)
        text = text.replace("<image>", rows) if "<image>" in text else rows + text
        return self.inputs(text, None) | dict(seen)

    @torch.no_grad()
    def rows(self, page):
        seen = _image_processor()([page], return_tensors="pt")
        return self.model.get_image_features(**seen).pooler_output[0].numpy()

    @torch.no_grad()
    def hidden(self, text, page):
        return self.model.model(**self.inputs(text, page)).last_hidden_state[0].numpy()

    @torch.no_grad()
    def generate(self, text, page=None, max_tokens=12, **options):
        """The text, the new ids, and the prompt's length."""
        inputs = self.inputs(text, page)
        length = inputs["input_ids"].shape[1]
        ids = self.model.generate(**inputs, max_new_tokens=max_tokens, **options)[
            0, length:
        ].tolist()
        shown = [token for token in ids if token not in (BOS, EOS)]
        return self.tokenizer.decode(shown, skip_special_tokens=False), ids, length


def answer_of(pieces):
    pieces = list(pieces)
    ids = [token for piece in pieces for token in piece.token_ids]
    return "".join(piece.text for piece in pieces), ids, pieces[0].num_input_tokens


def check_pages(client, name, expected):
    """For fp32. `expected` has each page's rows and its answer to its prompt."""

    def ask(n):
        return answer_of(client.stream(name, PROMPTS[n], image=PAGES[n], max_tokens=12))

    assert together(ask, range(len(PAGES))) == [answer for _, answer in expected]
    found = client.encode(name, image=PAGES, task="image_embeds").per_item()
    assert [len(rows) for rows in found] == [257 + 144 * tiles for tiles in (0, 6, 2, 4)]
    assert np.abs(np.concatenate(found) - np.concatenate([e[0] for e in expected])).max() <= 1e-4
