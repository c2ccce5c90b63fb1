"""Tiny random image encoders, and transformers' own way of using them."""

import torch
import transformers
from sentencepiece import SentencePieceTrainer
from tokenizers.pre_tokenizers import ByteLevel

from support import tiny
from triptych_export import samples

SIDE, CONTEXT = 32, 64
LABELS = ["cat", "dog", "<b>bird</b>"]
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOWER = {"image_size": SIDE, "patch_size": 8, **_SIZES}
_SQUARE = {"height": SIDE, "width": SIDE}


def _save(folder, model, *others):
    tiny.redraw(model)
    if hasattr(model, "logit_scale"):
        model.logit_scale.data.fill_(2.0)
    for part in (model, *others):
        part.save_pretrained(folder)
    return folder


def save_vit(folder):
    config = transformers.ViTConfig(id2label=dict(enumerate(LABELS)), **_TOWER)
    images = transformers.ViTImageProcessorPil(size=_SQUARE)
    return _save(folder, transformers.ViTForImageClassification(config), images)


def save_dinov2(folder, class_name="Dinov2Model"):
    """As the published ones were, it is trained for a larger picture than its processor makes."""
    sizes = {key: value for key, value in _TOWER.items() if key != "intermediate_size"}
    config = transformers.Dinov2Config(**sizes | {"image_size": 56}, num_labels=3)
    images = transformers.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=_SQUARE)
    return _save(folder, getattr(transformers, class_name)(config), images)


def save_clip(folder):
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{one}</w>" for one in letters), "<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=CONTEXT)
    text = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, **_SIZES}
    config = transformers.CLIPConfig(
        text_config=text | {"max_position_embeddings": CONTEXT},
        vision_config=_TOWER,
        projection_dim=24,
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=_SQUARE)
    processor = transformers.CLIPProcessor(images, tokenizer)
    return _save(folder, transformers.CLIPModel(config), processor)


def save_siglip(folder):
    folder.mkdir()
    with (folder / "trained.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(samples.sentences(samples.prose().lower())),
            model_writer=file,
            vocab_size=376,
            byte_fallback=True,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
    tokenizer = transformers.SiglipTokenizer(
        str(folder / "trained.model"), model_max_length=CONTEXT, model_input_names=["input_ids"]
    )
    text = {"vocab_size": 376, "bos_token_id": None, "eos_token_id": 1, **_SIZES}
    config = transformers.SiglipConfig(
        text_config=text | {"max_position_embeddings": CONTEXT}, vision_config=_TOWER
    )
    images = transformers.SiglipImageProcessorPil(size=_SQUARE)
    processor = transformers.SiglipProcessor(images, tokenizer)
    return _save(folder, transformers.SiglipModel(config), processor)


class Reference:
    def __init__(self, source):
        (class_name,) = transformers.AutoConfig.from_pretrained(source).architectures
        load = getattr(transformers, class_name).from_pretrained
        self.model = load(source, dtype=torch.float32).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")

    @torch.no_grad()
    def __call__(self, images, texts=None, **options):
        inputs = {"text": texts, "padding": "max_length"} if texts else {}
        return self.model(**self.processor(images=images, return_tensors="pt", **inputs), **options)
