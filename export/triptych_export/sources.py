"""What a SOURCE holds: a language model, perhaps with eyes; an encoder; or a matcher."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import LanguageSpec, MatchingSpec, Origin, TextSpec, VisionSpec
from triptych_export import STARTER, STARTER_FOLDER
from triptych_export.bridge import stored
from triptych_export.bridge.description import DESCRIPTION
from triptych_export.checkpoint import Checkpoint, open_checkpoint
from triptych_export.encoders.source import Encoder, open_encoder
from triptych_export.families import blip2
from triptych_export.families.deepseek.layouts import is_deepseek_ocr2
from triptych_export.families.deepseek.opening import PageReader, open_deepseek
from triptych_export.families.language_models import LanguageModel, generates, open_alone
from triptych_export.poolers.colbert import refuse_colbert
from triptych_export.poolers.pooler import Body
from triptych_export.revisions import bridge_revision, checkpoint_revision

_LEAST_TEXT = 8


@dataclass(frozen=True)
class _Located:
    kind: str
    location: str
    checkpoint: Checkpoint

    def origin(self, repository: Path) -> Origin:
        location = self.location
        if self.kind == "folder":
            location = os.path.relpath(location, repository.resolve())
        return Origin(self.kind, location, self.revision())

    def revision(self) -> str:
        return checkpoint_revision(self.checkpoint)

    def vision_spec(self) -> VisionSpec | None:
        return None


@dataclass(frozen=True)
class EncoderSource(_Located):
    encoder: Encoder

    def body(self) -> Body:
        return self.encoder.body

    def language_spec(self) -> TextSpec:
        return self.encoder.language


@dataclass(frozen=True)
class Source(_Located):
    language_model: LanguageModel
    bridge: stored.Bridge | None = None
    page_reader: PageReader | None = None

    def revision(self) -> str:
        if not self.bridge or self.bridge.folder == self.checkpoint.folder:
            return super().revision()
        return bridge_revision(self.bridge.folder)  # A trained one, with a folder of its own.

    def within(self, context_tokens: int) -> "Source":
        vision = self.vision_spec()
        least = _LEAST_TEXT + (vision.rows_per_image if vision else 0)
        if 0 < context_tokens < min(least, self.language_model.spec.context_tokens):
            raise TriptychError(f"context_tokens must be at least {least} for this model")
        return replace(self, language_model=self.language_model.within(context_tokens))

    def body(self) -> Body:
        spec = self.language_spec()
        pooling = "cls" if spec.reads_source else "last"
        return Body(spec.width, pooling, None, self.language_model.max_tokens)

    def language_spec(self) -> LanguageSpec:
        return self.language_model.spec

    def vision_spec(self) -> VisionSpec | None:
        if not self.bridge:
            return self.page_reader.spec if self.page_reader else None
        config, placeholder = (
            self.bridge.qformer.module.config,
            blip2.placeholder_id(self.checkpoint),
        )
        pixels = self.bridge.tower.pixels
        return VisionSpec(pixels, config.num_query_tokens, config.hidden_size, placeholder)


@dataclass(frozen=True)
class MatchingSource(_Located):
    matching: blip2.Matching

    def body(self) -> Body:
        return Body(self.matching.config.image_text_hidden_size, "cls")

    def language_spec(self) -> TextSpec:
        config = self.matching.config
        return TextSpec(
            vocab_size=config.vocab_size,
            context_tokens=config.max_position_embeddings,
            width=config.image_text_hidden_size,
        )

    def vision_spec(self) -> VisionSpec:
        config = self.matching.config
        return VisionSpec(self.matching.tower.pixels, config.num_query_tokens, config.hidden_size)

    def matching_spec(self) -> MatchingSpec:
        return MatchingSpec(*self.matching.tower.network.module.patches.positions.shape[1:])


AnySource = Source | EncoderSource | MatchingSource


def open_any_source(
    source: str, revision: str | None = None, trust_remote_code: bool = False
) -> AnySource:
    """`starter` always means the bundled bridge; a folder of that name is `./starter`."""
    folder = STARTER_FOLDER if source == STARTER else Path(source).expanduser()
    if (folder / DESCRIPTION).is_file():
        bridge = stored.open_bridge(folder)
        place = (STARTER, STARTER) if source == STARTER else ("folder", str(folder.resolve()))
        return Source(*place, bridge.language_model.checkpoint, bridge.language_model, bridge)
    checkpoint = open_checkpoint(source, revision)
    refuse_colbert(checkpoint)
    place = "hub" if checkpoint.revision else "folder", checkpoint.source
    if checkpoint.config().get("model_type") == blip2.MODEL_TYPE:
        if isinstance(opened := blip2.open_blip2(checkpoint), blip2.Matching):
            return MatchingSource(*place, checkpoint, opened)
        return Source(*place, checkpoint, opened.language_model, opened)
    if is_deepseek_ocr2(checkpoint.config()):
        reader, language = open_deepseek(checkpoint)
        return Source(*place, checkpoint, language, page_reader=reader)
    if generates(checkpoint):
        return Source(*place, checkpoint, open_alone(checkpoint))
    return EncoderSource(*place, checkpoint, open_encoder(checkpoint, trust_remote_code))


def open_source(source: str, revision: str | None = None) -> Source:
    """One that generates."""
    if not isinstance(opened := open_any_source(source, revision), Source):
        raise TriptychError(f"{source} is an encoder, not a language model")
    return opened


def reopen_source(origin: Origin, repository: Path, trust_remote_code: bool = False) -> AnySource:
    if origin.kind != "folder":
        return open_any_source(origin.location, origin.revision, trust_remote_code)
    folder = (repository.resolve() / origin.location).resolve()
    if not folder.is_dir():
        raise TriptychError(f"the checkpoint is no longer at {folder}; name it with --source")
    return open_any_source(str(folder), None, trust_remote_code)
