"""Small random checkpoints, saved by transformers as a user's would be."""

import json
import shutil

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

COLOURS = ("red", "green", "blue", "yellow")
CONTEXT = 128
WIDTH = 48


def redraw(model, spread=0.15):
    """Fresh models start with zero biases and unit norms, which would hide a swapped weight."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=spread)
    return model.eval()


def byte_tokenizer():
    from tokenizers.pre_tokenizers import ByteLevel

    vocab = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    return transformers.GPT2Tokenizer(vocab={**vocab, "<|endoftext|>": 256}, merges=[])


def byte_fallback_tokenizer():
    """Spells as Llama 2 does: words start with a mark, and an unknown character is its bytes."""
    words = ["\u2581", "a", "b", "\u2581a", "\u2581b"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    merges = [("\u2581", "a"), ("\u2581", "b")]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def save_gpt2(folder, tokenizer=None, spread=0.15, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT}
    end = tokenizer.eos_token_id
    options = {"vocab_size": len(tokenizer), "bos_token_id": end, "eos_token_id": end, **sizes}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**{**options, **changes}))
    redraw(model, spread).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_vit(folder):
    config = transformers.ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
    )
    redraw(transformers.ViTForImageClassification(config)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def save_colour_photos(folder):
    for split, count in (("train", 16), ("test", 2)):
        (folder / split).mkdir(parents=True)
        rows = []
        for colour in COLOURS:
            for index in range(count):
                name = f"{colour}_{index}.png"
                Image.new("RGB", (20 + index, 30), colour).save(folder / split / name)
                rows.append(json.dumps({"file_name": name, "text": colour[0]}))
        (folder / split / "metadata.jsonl").write_text("\n".join(rows))
    return folder


def variant(checkpoint, folder, config=None, weights=None):
    """A copy with some config keys changed, or with `weights` applied to its dict of tensors."""
    shutil.copytree(checkpoint, folder)
    if config:
        edit_json(folder / "config.json", **config)
    if weights:
        tensors = load_file(checkpoint / "model.safetensors")
        save_file(weights(tensors) or tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def save_gpt2_classifier(folder, base, auto_class, **changes):
    config = transformers.AutoConfig.from_pretrained(base, pad_token_id=256, **changes)
    redraw(getattr(transformers, auto_class).from_config(config)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
