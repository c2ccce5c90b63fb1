from functools import cache, partial

import pytest

from support import blip2, deepseek, image_encoders, vision_chat
from support.serving import served
from triptych_export.export import ExportOptions, export

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SAVERS = {
    "opt": blip2.save_opt,
    "flan": blip2.save_t5,
    "t5": partial(blip2.save_t5, flan=False),
    "blip2-opt": partial(blip2.save_blip2, kind="opt"),
    # As the -coco models are, it is made for larger pictures.
    "blip2-t5": partial(blip2.save_blip2, kind="t5", side=42),
    "itm": blip2.save_matching,
    "ocr": deepseek.save_ocr,
    "llama": partial(deepseek.save_llama, tie_word_embeddings=True, rope_parameters=LLAMA_3),
    "qwen2": partial(deepseek.save_llama, kind="Qwen2", hidden_size=60),
    "idefics3": vision_chat.save_idefics3,
    "llava": vision_chat.save_llava,
    "instructblip": vision_chat.save_instructblip,
    "vit": image_encoders.save_vit,
    "dinov2": image_encoders.save_dinov2,
    "dinov2-classes": partial(
        image_encoders.save_dinov2, class_name="Dinov2ForImageClassification"
    ),
    "clip": image_encoders.save_clip,
    "siglip": image_encoders.save_siglip,
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a tiny checkpoint's folder by its name. Do not change it."""
    folder = tmp_path_factory.mktemp("published")
    return cache(lambda name: SAVERS[name](folder / name))


@pytest.fixture(scope="session")
def published(checkpoint):
    return cache(lambda name: blip2.Published(checkpoint(name)))


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    """Gives a repository that holds that one checkpoint, past the gate. Do not change it."""

    @cache
    def repository(name, runtime="onnxruntime", precision="fp32"):
        folder = tmp_path_factory.mktemp(name) / "models"
        export(str(checkpoint(name)), folder, ExportOptions(None, runtime, precision))
        return folder

    return repository


@pytest.fixture(scope="package")
def server(exported):
    names = "opt", "flan", "blip2-opt", "blip2-t5", "itm", "llama", "ocr"
    with served(*map(exported, names)) as running:
        yield running


@pytest.fixture(scope="session")
def reader(checkpoint):
    return deepseek.Reference(checkpoint("ocr"))


@pytest.fixture(scope="session")
def pages_read(reader):
    cases = zip(deepseek.PROMPTS, deepseek.PAGES, strict=True)
    return [(reader.rows(page), reader.generate(text, page)) for text, page in cases]
