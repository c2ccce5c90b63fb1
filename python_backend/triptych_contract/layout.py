"""The Triton models of one export, how they are chained, and the files in them."""

from dataclasses import dataclass
from pathlib import Path

from triptych_contract import tensors
from triptych_contract.manifest import Manifest
from triptych_contract.tensors import TensorSpec

# A model's name is the export's name and one of these.
LANGUAGE_MODEL = ""
ENCODE = "_encode"
PREPROCESS = "_preprocess"
VISION_ENCODER = "_vision_encoder"
PROJECTION = "_projection"
POOLING = "_pooling"
PIPELINE = "_pipeline"
TEXT_PIPELINE = "_text_pipeline"
IMAGE_PIPELINE = "_image_pipeline"

MAX_BATCH_IMAGES = 8
# Bounds the hidden states that one ensemble request puts in shared memory.
MAX_PIECE_ROWS = 1024
ENGINE_SUFFIX = ".plan"
MODULE_SUFFIX = ".json"
CHECKPOINT_SUFFIX = ".checkpoint"
TOKENIZER_FILE = "tokenizer.json"
TOKEN_EMBEDDINGS_FILE = "token_embeddings.npy"
GRAPH_HOMES = {
    "language_model": LANGUAGE_MODEL,
    "encoder": ENCODE,
    "vision_tower": VISION_ENCODER,
    "qformer": VISION_ENCODER,
    "projection": PROJECTION,
}
# The names of each image graph's input and output.
IMAGE_GRAPH_TENSORS = {
    "vision_tower": ("pixel_values", "features"),
    "qformer": ("features", "queries"),
    "projection": ("queries", "image_rows"),
}


def graphs_in(role: str) -> list[str]:
    return [graph for graph, home in GRAPH_HOMES.items() if home == role]


def version_folder(repository: Path, name: str, role: str) -> Path:
    return repository / f"{name}{role}" / "1"


def graph_path(repository: Path, name: str, graph: str, suffix: str = ".onnx") -> Path:
    return version_folder(repository, name, GRAPH_HOMES[graph]) / f"{graph}{suffix}"


def tokenizer_path(repository: Path, manifest: Manifest) -> Path:
    role = ENCODE if manifest.encoder else LANGUAGE_MODEL
    return version_folder(repository, manifest.name, role) / TOKENIZER_FILE


def pooler_path(repository: Path, name: str) -> Path:
    return version_folder(repository, name, ENCODE) / "pooler.safetensors"


def runtime_of(manifest: Manifest, graph: str) -> str:
    """One matrix product is not worth the gigabyte that torch and CUDA take in its stage."""
    light = manifest.runtime == "torch" and graph == "projection"
    return "onnxruntime" if light else manifest.runtime


@dataclass(frozen=True)
class Stage:
    """A Python-backend model. `entry` is its class in `triptych_backend.edge.models`.

    Specs give whole shapes. In a `batched` stage, Triton batches over their first dimension.
    """

    role: str
    entry: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    optional_inputs: bool = False
    batched: bool = False
    decoupled: bool = False


@dataclass(frozen=True)
class Step:
    """A stage in an ensemble, with the tensors that it uses there. They keep their names."""

    role: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


@dataclass(frozen=True)
class Ensemble:
    role: str
    steps: list[Step]

    @property
    def inputs(self) -> list[TensorSpec]:
        made = {spec.name for step in self.steps for spec in step.outputs}
        return [spec for step in self.steps for spec in step.inputs if spec.name not in made]

    @property
    def outputs(self) -> list[TensorSpec]:
        return self.steps[-1].outputs


def stages(manifest: Manifest) -> dict[str, Stage]:
    image_inputs = tensors.image_tensor_inputs(manifest)
    if manifest.encoder:
        # A hop costs about as much as a small encoder does, so one process does everything.
        inputs = tensors.ENCODE_INPUTS + image_inputs
        return {ENCODE: Stage(ENCODE, "Encoder", inputs, tensors.ENCODE_OUTPUTS, True)}
    found = [
        Stage(
            LANGUAGE_MODEL,
            "LanguageModel",
            [
                *tensors.GENERATE_INPUTS,
                *image_inputs,
                *tensors.HIDDEN_STATE_INPUTS,
                tensors.IMAGE_ROWS,
                tensors.CANCEL_TICKET,
            ],
            tensors.GENERATE_OUTPUTS + tensors.HIDDEN_STATE_OUTPUTS,
            optional_inputs=True,
            decoupled=True,
        ),
        Stage(
            ENCODE,
            "Encode",
            tensors.ENCODE_INPUTS + image_inputs,
            tensors.ENCODE_OUTPUTS,
            optional_inputs=True,
        ),
        Stage(POOLING, "Pooling", tensors.HIDDEN_STATE_OUTPUTS, [tensors.POOLED]),
    ]
    if vision := manifest.vision:
        side, rows = vision.pixels.size, vision.rows_per_image
        pixels = TensorSpec("pixels", "FP32", (-1, 3, side, side))
        queries = TensorSpec("queries", "FP32", (-1, rows, vision.query_width))
        found += [
            Stage(PREPROCESS, "Preprocess", tensors.PREPROCESS_INPUTS, [pixels], True),
            Stage(VISION_ENCODER, "VisionEncoder", [pixels], [queries], batched=True),
            Stage(PROJECTION, "Projection", [queries], [tensors.IMAGE_ROWS], batched=True),
        ]
    return {stage.role: stage for stage in found}


def ensembles(manifest: Manifest) -> list[Ensemble]:
    """The whole chain, and its two halves, so that a request pays for no hop that it can skip."""
    if manifest.encoder:
        return []
    whole = {role: Step(role, s.inputs, s.outputs) for role, s in stages(manifest).items()}
    reading = [*tensors.HIDDEN_STATE_INPUTS, tensors.IMAGE_ROWS]
    text = [Step(LANGUAGE_MODEL, reading, tensors.HIDDEN_STATE_OUTPUTS), whole[POOLING]]
    if not manifest.vision:
        return [Ensemble(TEXT_PIPELINE, text)]
    image = [whole[PREPROCESS], whole[VISION_ENCODER], whole[PROJECTION]]
    return [
        Ensemble(PIPELINE, image + text),
        Ensemble(IMAGE_PIPELINE, image),
        Ensemble(TEXT_PIPELINE, text),
    ]
