"""The manifest: what one export in a repository is. Stored as `NAME.manifest.json`."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triptych_contract.errors import TriptychError, quote
from triptych_contract.pixels import PixelRecipe, Tiling
from triptych_contract.pooler import PoolerSpec
from triptych_contract.runtimes import ONNX_RUNTIME, RuntimeSpec, runtime_named
from triptych_contract.upgrade import upgrade

# `upgrade.py` says what each older version held.
FORMAT_VERSION = 6
SUFFIX = ".manifest.json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


@dataclass(frozen=True)
class Origin:
    """`kind` is starter, hub or folder. A folder's `location` is relative to the repository.

    `revision` is a commit on the hub, or otherwise a digest of the source's files.
    """

    kind: str
    location: str
    revision: str | None


@dataclass(frozen=True)
class LanguageSpec:
    """The network that reads text. An encoder has no cache, so its next three sizes are 0.

    With a `decoder_start_id` it is an encoder and a decoder, as T5 is. The prompt is then the
    encoder's source, whose keys and values for cross-attention are a sequence's first cache rows.

    `heads` counts those of the cache. `repeatable_ids` are spared by a windowed n-gram rule.
    """

    vocab_size: int
    context_tokens: int
    width: int
    layers: int
    heads: int
    head_size: int
    bos_id: int | None
    eos_ids: list[int]
    decoder_start_id: int | None = None
    has_experts: bool = False
    repeatable_ids: list[int] = field(default_factory=list)

    @property
    def reads_source(self) -> bool:
        return self.decoder_start_id is not None

    @property
    def cached_values(self) -> int:
        """How many numbers the cache holds for each token: keys and values, in every layer."""
        return 2 * self.layers * self.heads * self.head_size


@dataclass(frozen=True)
class EncoderSpec:
    """Of a network that reads each item whole, and does not generate.

    `encoder_only` leaves a decoder out. Without `has_states`, the last layer has no row for each
    token, so only the head, or with none the first row, is of use.

    The last three say which items may share a batch and keep their answers: any at all; those of
    different lengths; and, if there is a `counted_id`, only those that hold it equally often.
    """

    inputs: list[str]
    pad_id: int
    auto_class: str
    remote_code: bool = False
    encoder_only: bool = False
    has_states: bool = True
    batches: bool = True
    pads: bool = True
    counted_id: int | None = None


@dataclass(frozen=True)
class VisionSpec:
    """`placeholder_id` is the token that transformers' processor puts in the image's place.

    With `tiling`, `pixels` and `rows_per_image` are those of a page that has no tiles.
    """

    pixels: PixelRecipe
    rows_per_image: int
    query_width: int
    placeholder_id: int | None = None
    tiling: Tiling | None = None


@dataclass(frozen=True)
class MatchingSpec:
    """Of a BLIP-2 with matching heads and no language model: the size of its tower's output."""

    feature_rows: int
    feature_width: int


@dataclass(frozen=True)
class Measurement:
    """One line of the fidelity gate. `bound` is `at most` or `at least`."""

    name: str
    value: float
    bound: str
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit if self.bound == "at most" else self.value >= self.limit


@dataclass(frozen=True)
class Build:
    """What an export was made on, and for."""

    gpu: str | None = None
    # That package's module and version, in two words.
    tensorrt: str | None = None
    # The GPU's memory, where the default size of a cache of slots follows from it.
    gpu_bytes: int | None = None
    # The settings that the engine of its encoder or language model was built for.
    engine_limits: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """`precisions` maps each graph to its own. `fidelity` is empty if the gate was skipped."""

    name: str
    source: Origin
    language: LanguageSpec
    vision: VisionSpec | None
    runtime: str = ONNX_RUNTIME.name
    pooling: str = "last"
    precisions: dict[str, str] = field(default_factory=dict)
    # Only what the user chose.
    settings: dict[str, int | bool] = field(default_factory=dict)
    fidelity: list[Measurement] = field(default_factory=list)
    build: Build = field(default_factory=Build)
    encoder: EncoderSpec | None = None
    pooler: PoolerSpec = field(default_factory=PoolerSpec)
    matching: MatchingSpec | None = None
    # Where the language model has another runtime than the rest.
    language_runtime: str | None = None
    # The checkpoint's own temperature, top_p, top_k and repetition_penalty, where it states them.
    sampling_defaults: dict[str, float | int] = field(default_factory=dict)
    exporter_revision: str | None = None
    # `identity.export_id_of` also gives one to an export that stores none.
    export_id: str | None = None

    @property
    def runtime_spec(self) -> RuntimeSpec:
        """Of the export as a whole. `layout.runtime_of` has the exceptions."""
        return runtime_named(self.runtime)

    @property
    def generates(self) -> bool:
        return not (self.encoder or self.matching)

    @property
    def main_graph(self) -> str:
        """That of its largest network."""
        if self.generates:
            return "language_model"
        return "encoder" if self.encoder else "vision_tower"

    @property
    def tiling(self) -> Tiling | None:
        return self.vision.tiling if self.vision else None


def check_name(name: str) -> str:
    """Names become folders, URL paths and strings in config.pbtxt, so they stay plain."""
    if not _NAME.fullmatch(name):
        raise TriptychError(
            f"{quote(name)} cannot name a model: use up to 128 ASCII letters, digits, '.', '_' "
            "and '-', starting with a letter or digit"
        )
    return name


def default_name(source: str) -> str:
    """The last part of SOURCE, made plain."""
    path = Path(source).expanduser()
    last = path.resolve().name if path.name in ("", "..") else path.name
    return re.sub(r"[^A-Za-z0-9._-]+", "-", last).strip("._-")[:128] or "model"


def exports_in(repository: Path) -> list[str]:
    names = (path.name.removesuffix(SUFFIX) for path in repository.glob(f"*{SUFFIX}"))
    return sorted(filter(_NAME.fullmatch, names))


def manifest_path(repository: Path, name: str) -> Path:
    return repository / f"{name}{SUFFIX}"


def write_manifest(manifest: Manifest, repository: Path) -> None:
    values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    manifest_path(repository, manifest.name).write_text(json.dumps(values, indent=2) + "\n")


def read_manifest(repository: Path, name: str) -> Manifest:
    path = manifest_path(repository, name)
    try:
        values = json.loads(path.read_bytes())
        if (version := values.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise TriptychError(
                f"{path} has format version {quote(version)}, and this release reads "
                f"up to {FORMAT_VERSION}; upgrade Triptych"
            )
        return _from_json(upgrade(values, version))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TriptychError(f"cannot read {path} ({error!r}); export the model again") from error


def _from_json(values: dict[str, Any]) -> Manifest:
    if (vision := values["vision"]) is not None:
        tiling = vision.get("tiling") and Tiling(**vision["tiling"])
        vision = VisionSpec(
            **vision | {"pixels": PixelRecipe(**vision["pixels"]), "tiling": tiling}
        )
    nested = {
        "source": Origin(**values["source"]),
        "language": LanguageSpec(**values["language"]),
        "vision": vision,
        "encoder": values.get("encoder") and EncoderSpec(**values["encoder"]),
        "matching": values.get("matching") and MatchingSpec(**values["matching"]),
        "pooler": PoolerSpec.from_json(values.get("pooler", {})),
        "build": Build(**values.get("build", {})),
        "fidelity": [Measurement(**line) for line in values["fidelity"]],
    }
    return Manifest(**{**values, **nested})
