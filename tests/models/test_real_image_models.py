"""The real weights of SmolVLM, SigLIP, ViT and DINOv2, on real photos and through the server."""

import base64
import io
import json
import tarfile

import numpy as np
import openai
import pytest
from PIL import Image

from support import image_encoders, vision_chat
from support.oracle import error, unit
from support.serving import api_for, file_of, served
from support.vision_chat import IMAGE, answer_of, user
from triptych_export.export import ExportOptions, export

pytestmark = pytest.mark.models

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIGLIP = "google/siglip-base-patch16-224"


@pytest.fixture(scope="module")
def photos(public_data):
    """The test split's labels, each with its pictures."""
    found = {}
    with tarfile.open(public_data("captioned_photos.tar")) as archive:
        for row in map(json.loads, archive.extractfile("test/metadata.jsonl")):
            file = io.BytesIO(archive.extractfile(f"test/{row['file_name']}").read())
            found.setdefault(row["label"], []).append(Image.open(file))
    return found


def as_part(picture):
    url = "data:image/png;base64," + base64.b64encode(file_of(picture)).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def test_smolvlm_in_fp32_equals_transformers_on_photos_of_twenty_shapes(photos, tmp_path):
    firsts = [pictures[0] for pictures in photos.values()]
    ratios = [*np.geomspace(1 / 8, 1 / 1.5, 9), 1, *np.geomspace(1.3, 8, 10)]
    pictures = [
        one.resize((round(200 * ratio**0.5), round(200 / ratio**0.5)))
        for one, ratio in zip(firsts[::4], ratios, strict=False)
    ]
    assert len({one.size for one in pictures}) == 20
    chat = [user(IMAGE, "Describe this image.")]
    export(SMOLVLM, tmp_path, ExportOptions("smol", precision="fp32"))
    with served(tmp_path) as server, api_for(server.url) as url:
        found = [
            answer_of(server.client.generate("smol", messages=chat, image=one, max_tokens=16))
            for one in pictures
        ]
        pair = [photos["elephant"][0], photos["pizza"][0]]
        with openai.OpenAI(base_url=f"{url}/v1", api_key="-") as sdk:
            replies = [
                sdk.chat.completions.create(
                    model="smol",
                    messages=[user(*map(as_part, shown), "What do you see?")],
                    max_tokens=32,
                    temperature=0,
                )
                for shown in (pair[:1], pair)
            ]

    reference = vision_chat.Reference(SMOLVLM)
    assert found == [reference.generate(chat, [one], 16) for one in pictures]
    for count, reply in enumerate(replies, 1):
        asked = [user(*[IMAGE] * count, "What do you see?")]
        length, ids = reference.generate(asked, pair[:count], 32, do_image_splitting=False)
        text = reference.processor.decode(ids, skip_special_tokens=True)
        assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (length, text)
        print(count, text)


def test_siglip_finds_photos_as_transformers_does(photos, tmp_path):
    pictures = [one for some in photos.values() for one in some]
    labels = np.repeat(range(len(photos)), [len(some) for some in photos.values()])
    texts = [f"a photo of a {label}" for label in photos]
    manifest = export(SIGLIP, tmp_path, ExportOptions("siglip"))
    with served(tmp_path) as server:
        ours = server.client.embed("siglip", texts), server.client.embed("siglip", image=pictures)

    reference = image_encoders.Reference(SIGLIP)
    batches = [reference(pictures[at : at + 16], ["a"]) for at in range(0, len(pictures), 16)]
    theirs = (
        reference(pictures[:1], texts).text_embeds.numpy(),
        np.concatenate([one.image_embeds for one in batches]),
    )
    recalls = [
        np.mean(labels[(queries @ images.T).argmax(1)] == np.arange(len(texts)))
        for queries, images in (ours, theirs)
    ]
    errors = list(map(error, ours, theirs))
    print(manifest.precisions, "recall at 1:", recalls, "errors of texts and images:", errors)
    assert abs(recalls[0] - recalls[1]) <= 0.01
    assert max(errors) <= 0.03


def test_vit_classifies_as_transformers_does(photos, tmp_path):
    pictures = [some[0] for some in photos.values()][::3]
    manifest = export("google/vit-base-patch16-224", tmp_path, ExportOptions("vit"))
    with served(tmp_path) as server:
        found = server.client.classify("vit", image=pictures)
    expected = image_encoders.Reference("google/vit-base-patch16-224")(pictures).logits.softmax(1)
    gap = np.abs([one.scores for one in found] - expected.numpy()).max()
    print(manifest.precisions, "largest difference:", gap)
    assert gap <= 0.02


def test_dinov2_embeds_as_transformers_does(photos, tmp_path):
    pictures = [some[0] for some in photos.values()][::3]
    manifest = export("facebook/dinov2-small", tmp_path, ExportOptions("dino"))
    with served(tmp_path) as server:
        found = server.client.embed("dino", image=pictures)
    expected = image_encoders.Reference("facebook/dinov2-small")(pictures).pooler_output
    print(manifest.precisions, "error:", error(found, unit(expected.numpy())))
    assert error(found, unit(expected.numpy())) <= 0.03
