"""What a SOURCE holds: a language model, alone or behind a bridge."""

import os
from dataclasses import dataclass
from pathlib import Path

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import LanguageSpec, Origin, VisionSpec
from triptych_export import STARTER, STARTER_FOLDER
from triptych_export.bridge import stored
from triptych_export.checkpoint import open_checkpoint
from triptych_export.families import LanguageModel, open_language_model


@dataclass(frozen=True)
class Source:
    kind: str
    location: str
    language_model: LanguageModel
    bridge: stored.Bridge | None = None

    def origin(self, repository: Path) -> Origin:
        location = self.location
        if self.kind == "folder":
            location = os.path.relpath(location, repository.resolve())
        return Origin(self.kind, location, self.language_model.checkpoint.revision)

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


def open_source(source: str, revision: str | None = None) -> Source:
    """`starter` always means the bundled bridge; a folder of that name is `./starter`."""
    if source == STARTER:
        bridge = stored.open_bridge(STARTER_FOLDER)
        return Source(STARTER, STARTER, bridge.language_model, bridge)
    folder = Path(source).expanduser()
    if (folder / stored.DESCRIPTION).is_file():
        bridge = stored.open_bridge(folder)
        return Source("folder", str(folder.resolve()), bridge.language_model, bridge)
    checkpoint = open_checkpoint(source, revision)
    kind = "hub" if checkpoint.revision else "folder"
    return Source(kind, checkpoint.source, open_language_model(checkpoint))


def reopen_source(origin: Origin, repository: Path) -> Source:
    if origin.kind != "folder":
        return open_source(origin.location, origin.revision)
    folder = (repository.resolve() / origin.location).resolve()
    if not folder.is_dir():
        raise TriptychError(f"the checkpoint is no longer at {folder}; name it with --source")
    return open_source(str(folder))
