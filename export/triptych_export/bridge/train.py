"""`triptych bridge`: from a folder of captioned images to a SOURCE for export."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from triptych_contract.errors import TriptychError
from triptych_export.bridge import stored
from triptych_export.bridge.dataset import Example, read_dataset
from triptych_export.bridge.description import DESCRIPTION, Frozen
from triptych_export.bridge.features import cached_features, fingerprint
from triptych_export.bridge.loop import Phase, run_phase
from triptych_export.bridge.objectives import Caption, CaptionPicker, teacher_forced
from triptych_export.checkpoint import open_checkpoint
from triptych_export.language_models import LanguageModel
from triptych_export.progress import say
from triptych_export.towers import open_language_model, open_vision_tower
from triptych_models.families.qformer import Projection, QFormer, QFormerConfig

_QUERIES = 8
_SCORING_BATCH = 32


@dataclass(frozen=True)
class TrainingOptions:
    vision: str = "google/vit-base-patch16-224"
    language_model: str = "openai-community/gpt2"
    qformer_epochs: int = 3
    epochs: int = 5


def train_bridge(data: Path, out: Path, options: TrainingOptions) -> dict[str, float]:
    """Train, or resume, and return the held-out score. That score never steers training."""
    if (out / DESCRIPTION).exists():
        raise TriptychError(f"{out} already holds a trained bridge; choose another --out")
    train, held_out = read_dataset(data)
    examples = train + held_out
    tower = open_vision_tower(open_checkpoint(options.vision))
    language = open_language_model(open_checkpoint(options.language_model))
    frozen = Frozen.of(tower.checkpoint), Frozen.of(language.checkpoint)
    bos_id = language.bos_id
    if bos_id is None or not language.eos_ids:
        raise TriptychError(f"{options.language_model} names no bos_token_id or no eos_token_id")
    captions = [_tokenize(example, language) for example in examples]

    work = out / "unfinished-training"
    work.mkdir(parents=True, exist_ok=True)
    row_of = {path: row for row, path in enumerate(dict.fromkeys(e.image for e in examples))}
    pictures = fingerprint(tower, list(row_of))
    features = cached_features(tower, list(row_of), work / f"features-{pictures}.f16")
    rows = np.array([row_of[example.image] for example in examples])
    inputs = pictures, rows.tolist(), captions, len(train), options, frozen
    run = hashlib.sha256(repr(inputs).encode())

    gpt2 = language.network.load()
    torch.manual_seed(0)
    qformer = _new_qformer(features.shape[-1])
    projection = Projection(qformer.config, gpt2.config.n_embd)
    picker = CaptionPicker(captions[: len(train)], qformer.config.hidden_size)

    def look(batch: list[int]) -> Tensor:
        queries: Tensor = qformer(torch.from_numpy(features[rows[batch]]).float())
        return queries

    def pick(batch: list[int]) -> Tensor:
        loss: Tensor = picker(look(batch), [captions[i] for i in batch])
        return loss

    def write(batch: list[int]) -> tuple[Tensor, Tensor]:
        return teacher_forced(gpt2, projection(look(batch)), [captions[i] for i in batch], bos_id)

    @torch.no_grad()
    def score() -> dict[str, float]:
        batches = torch.arange(len(train), len(examples)).split(_SCORING_BATCH)
        results = [write(batch.tolist()) for batch in batches]
        return {
            "examples": len(held_out),
            "loss": round(sum(float(loss) * len(ok) for loss, ok in results) / len(held_out), 4),
            "exact_captions": round(sum(int(ok.sum()) for _, ok in results) / len(held_out), 4),
        }

    looking = Phase(
        name="Q-Former",
        epochs=options.qformer_epochs,
        batch_size=32,
        peak_rates=[(qformer, 7e-4), (picker, 7e-4)],
        loss=pick,
    )
    writing = Phase(
        name="Captions",
        epochs=options.epochs,
        batch_size=16,
        peak_rates=[(qformer, 3e-4), (projection, 2e-3)],
        loss=lambda batch: write(batch)[0],
    )
    list(run_phase(looking, len(train), work / f"qformer-{run.hexdigest()[:16]}.pt"))
    for epoch in run_phase(writing, len(train), work / f"captions-{run.hexdigest()[:16]}.pt"):
        if epoch < options.epochs:
            say(describe(score()))

    for module in (qformer, projection):
        module.half().float()  # Score the weights as they will be stored.
    result = score()
    stored.save_bridge(out, (qformer, projection), frozen, result)
    shutil.rmtree(work)
    return result


def describe(score: dict[str, float]) -> str:
    return (
        f"Held out: {score['exact_captions']:.1%} of {score['examples']} captions exact, "
        f"loss {score['loss']:.3f}"
    )


def _tokenize(example: Example, language: LanguageModel) -> Caption:
    config = language.network.module.config
    ids = language.tokenizer.encode(example.caption, add_special_tokens=False).ids
    most_tokens = config.n_positions - _QUERIES - 1
    if len(ids) > most_tokens:
        raise TriptychError(
            f"the caption of {example.image} has {len(ids)} tokens; "
            f"the language model takes {most_tokens}"
        )
    if max(ids, default=0) >= config.vocab_size:
        raise TriptychError(f"the caption of {example.image} has a token that the model lacks")
    return (*ids, language.eos_ids[0])


def _new_qformer(vision_width: int) -> QFormer:
    qformer = QFormer(
        QFormerConfig(
            num_query_tokens=_QUERIES,
            hidden_size=384,
            num_hidden_layers=2,
            num_attention_heads=6,
            intermediate_size=1024,
            cross_attention_frequency=1,
            encoder_hidden_size=vision_width,
        )
    )
    for parameter in qformer.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    return qformer
