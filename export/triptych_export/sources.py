"""What a SOURCE holds: a language model, alone or behind a bridge; or an encoder."""

import os
from dataclasses import dataclass
from pathlib import Path

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import LanguageSpec, Origin, VisionSpec
from triptych_export import STARTER, STARTER_FOLDER
from triptych_export.bridge import stored
from triptych_export.checkpoint import Checkpoint, open_checkpoint
from triptych_export.encoders.source import Encoder, open_encoder
from triptych_export.families import LanguageModel, open_language_model
from triptych_export.poolers.pooler import Body


@dataclass(frozen=True)
class _Located:
    kind: str
    location: str
    checkpoint: Checkpoint

    def origin(self, repository: Path) -> Origin:
        location = self.location
        if self.kind == "folder":
            location = os.path.relpath(location, repository.resolve())
        return Origin(self.kind, location, self.checkpoint.revision)

    def vision_spec(self) -> VisionSpec | None:
        return None


@dataclass(frozen=True)
class EncoderSource(_Located):
    encoder: Encoder

    def body(self) -> Body:
        return self.encoder.body

    def language_spec(self) -> LanguageSpec:
        return self.encoder.language


@dataclass(frozen=True)
class Source(_Located):
    language_model: LanguageModel
    bridge: stored.Bridge | None = None

    def body(self) -> Body:
        return Body(self.language_spec().width, "last", None, self.language_model.max_tokens)

    def language_spec(self) -> LanguageSpec:
        config = self.language_model.network.module.config
        return LanguageSpec(
            vocab_size=config.vocab_size,
            context_tokens=config.n_positions,
            width=config.n_embd,
            layers=config.n_layer,
            heads=config.n_head,
            head_size=config.n_embd // config.n_head,
            bos_id=self.language_model.bos_id,
            eos_ids=self.language_model.eos_ids,
        )

    def vision_spec(self) -> VisionSpec | None:
        if not self.bridge:
            return None
        config = self.bridge.qformer.module.config
        return VisionSpec(self.bridge.tower.pixels, config.num_query_tokens, config.hidden_size)


def open_any_source(
    source: str, revision: str | None = None, trust_remote_code: bool = False
) -> Source | EncoderSource:
    """`starter` always means the bundled bridge; a folder of that name is `./starter`."""
    folder = STARTER_FOLDER if source == STARTER else Path(source).expanduser()
    if (folder / stored.DESCRIPTION).is_file():
        bridge = stored.open_bridge(folder)
        place = (STARTER, STARTER) if source == STARTER else ("folder", str(folder.resolve()))
        return Source(*place, bridge.language_model.checkpoint, bridge.language_model, bridge)
    checkpoint = open_checkpoint(source, revision)
    place = "hub" if checkpoint.revision else "folder", checkpoint.source
    if checkpoint.config().get("model_type") == "gpt2":
        return Source(*place, checkpoint, open_language_model(checkpoint))
    return EncoderSource(*place, checkpoint, open_encoder(checkpoint, trust_remote_code))


def open_source(source: str, revision: str | None = None) -> Source:
    """One that generates."""
    if not isinstance(opened := open_any_source(source, revision), Source):
        raise TriptychError(f"{source} is an encoder, not a language model")
    return opened


def reopen_source(
    origin: Origin, repository: Path, trust_remote_code: bool = False
) -> Source | EncoderSource:
    if origin.kind != "folder":
        return open_any_source(origin.location, origin.revision, trust_remote_code)
    folder = (repository.resolve() / origin.location).resolve()
    if not folder.is_dir():
        raise TriptychError(f"the checkpoint is no longer at {folder}; name it with --source")
    return open_any_source(str(folder), None, trust_remote_code)
