"""The settings that an export runs with, and whether it can."""

from triptych_contract import layout
from triptych_contract.defaults import default_settings
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import EncoderManifest, Manifest
from triptych_contract.placement import check_ranks
from triptych_contract.settings import AtExport, Choices, Settings, keys_that_fix


def settings_for(manifest: Manifest, overrides: Choices | None = None) -> Settings:
    """Its defaults, then what was chosen at export, then `overrides`.

    An override of None undoes what was chosen at export.
    """
    return default_settings(manifest).changed({**manifest.settings, **(overrides or {})})


def built_settings(manifest: Manifest) -> Settings:
    """With the limits that its engine was built for. The rest are plain defaults."""
    return Settings().changed(manifest.build.engine_limits)


def engine_limits(manifest: Manifest, settings: Settings) -> dict[str, int]:
    """Those of the settings that its engine's profiles are made from."""
    has_limits = manifest.generates or isinstance(manifest, EncoderManifest)
    if not has_limits or not layout.runtime_of(manifest, manifest.main_graph).builds_engines:
        return {}
    keys = keys_that_fix(AtExport.ENGINE_CEILING)
    if manifest.generates:
        keys.remove("max_encoder_tokens")
    return {key: value for key, value in settings.by_key().items() if key in keys and value}


def check_settings(manifest: Manifest, settings: Settings) -> None:
    """Refuses a value that only another export could serve."""
    check_ranks(manifest, settings)
    if not manifest.reads_text:
        return
    context = manifest.language.context_tokens
    if manifest.generates and (settings.limits.context_tokens or context) > context:
        raise TriptychError(
            f"{manifest.name} was exported with a context of {context}; "
            "only an export can raise context_tokens"
        )
    wanted = engine_limits(manifest, settings)
    for key, most in manifest.build.engine_limits.items():
        if isinstance(manifest, EncoderManifest) and key != "max_encoder_tokens":
            continue  # A batch past an encoder engine's own limits is run in parts.
        value = wanted[key]
        if key != "max_batch_sequences":
            value = min(value, context)  # No sequence has more tokens than this.
        if value > most:
            raise TriptychError(
                f"the engines of {manifest.name} take {key} up to {most}; "
                f"{rebuild_advice(manifest)} --set {key}={value}"
            )


def rebuild_advice(manifest: Manifest) -> str:
    source = "SOURCE" if manifest.source.kind == "folder" else manifest.source.location
    return (
        "build the engines again where they will run: "
        f"triptych export {source} --out REPO --name {manifest.name} --runtime tensorrt"
    )
