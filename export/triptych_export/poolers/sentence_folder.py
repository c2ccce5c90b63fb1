"""A sentence-transformers folder's own files, in the old layout and in the new."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from triptych_backend.arrays import Floats
from triptych_contract.errors import TriptychError, quote
from triptych_contract.pooler import Dense
from triptych_export.checkpoint import Checkpoint, read_json
from triptych_export.weights import WeightFiles

# Their name, the old layout's flag, and ours; in the order in which the flags are joined.
_MODES = (
    ("cls", "cls_token", "cls"),
    ("max", "max_tokens", "max"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)
_CHANGE_THE_ANSWER = ("processing_kwargs", "config_args", "config_kwargs")
_ACTIVATIONS = ("identity", "gelu", "relu", "sigmoid", "silu", "softmax", "tanh")


@dataclass
class Modules:
    """What follows the network. `pooling` is None where the folder does not say."""

    pooling: str | None = None
    include_prompt: bool = True
    normalize: bool = True
    projector: list[Dense] = field(default_factory=list)
    weights: dict[str, Floats] = field(default_factory=dict)


def activation_named(path: object, where: object) -> str:
    """From a class path, which is only ever read as a name."""
    module, _, name = str(path).rpartition(".")
    if not module.startswith("torch.nn") or name.lower() not in _ACTIVATIONS:
        raise TriptychError(f"{where} names the activation {quote(path)}, which is not implemented")
    return name.lower()


def apply_lower_case(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    if checkpoint.json("sentence_bert_config.json").get("do_lower_case"):
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)


def read_modules(checkpoint: Checkpoint) -> Modules:
    options = checkpoint.json("sentence_bert_config.json")
    unread = [key for key in _CHANGE_THE_ANSWER if options.get(key)]
    if "message" in (options.get("modality_config") or {}):
        unread.append("a chat template (modality_config)")
    if unread:
        raise TriptychError(
            f"{checkpoint.source}: sentence_bert_config.json has {unread[0]}, "
            "which is not implemented"
        )
    found = Modules()
    kinds: list[str] = []
    for kind, path in checkpoint.modules():
        where = f"{checkpoint.source}: the module {quote(path or kind)}"
        in_order = "Normalize" not in kinds and (kind != "Pooling" or kinds == ["Transformer"])
        if kind == "Pooling" and in_order:
            values = read_json(checkpoint.folder / path / "config.json")
            found.pooling = _pooling(values, where)
            found.include_prompt = bool(values.get("include_prompt", True))
        elif kind == "Dense" and in_order:
            _add_dense(found, checkpoint.folder / path, where)
        elif kind == "Dropout":
            continue
        elif kind != "Normalize" and (kind != "Transformer" or kinds or path not in ("", ".")):
            raise TriptychError(
                f"{where} is not implemented there; the modules must be a Transformer at the top "
                "of the folder, then Pooling, any Dense, and Normalize"
            )
        kinds.append(kind)
    if found.pooling:
        found.normalize = "Normalize" in kinds
    elif found.projector:  # With no pooling before it, it projects each token.
        found.pooling = "all"
    return found


def _pooling(values: dict[str, Any], where: str) -> str:
    ours = {theirs: name for theirs, _, name in _MODES}
    flagged = [theirs for theirs, flag, _ in _MODES if values.get(f"pooling_mode_{flag}")]
    modes = values.get("pooling_mode") or flagged or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in modes if str(mode) not in ours]:
        raise TriptychError(f"{where} has the pooling mode {quote(unknown[0])}, which is unknown")
    return "+".join(ours[mode] for mode in modes)


def _add_dense(found: Modules, folder: Path, where: str) -> None:
    values = read_json(folder / "config.json")
    files = WeightFiles.in_folder(folder)
    if (
        found.pooling
        and values.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    ):
        raise TriptychError(f"{where} does not read the pooled vector, which is not implemented")
    name = f"projector.{len(found.projector)}"
    residual = bool(values.get("use_residual"))
    in_width = values.get("in_features", 0)
    out_width = values.get("out_features", 0)
    shape = (out_width, in_width)
    wanted: dict[str, tuple[int, ...]] = {"linear.weight": shape}
    if values.get("bias", True):
        wanted["linear.bias"] = (out_width,)
    if residual and in_width != out_width:
        wanted["residual.weight"] = shape
    stored = {key: entry.shape for key, entry in files.entries.items()}
    if stored != wanted:
        raise TriptychError(f"{where} has the weights {stored}, and its config calls for {wanted}")
    parts = {"linear.weight": "weight", "linear.bias": "bias", "residual.weight": "residual"}
    found.weights |= {f"{name}.{parts[key]}": files.read(key).numpy() for key in wanted}
    activation = activation_named(values.get("activation_function", "torch.nn.Tanh"), where)
    found.projector.append(
        Dense(
            name, in_width=in_width, out_width=out_width, activation=activation, residual=residual
        )
    )
