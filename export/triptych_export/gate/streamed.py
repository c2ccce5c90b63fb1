"""A model of transformers whose large layers read their weights as they run, and then drop them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.initialization import no_init_weights

from triptych_contract.errors import TriptychError
from triptych_export.checkpoint import Checkpoint
from triptych_export.weights import WeightFiles, with_new_start

MOST_RESIDENT_BYTES = 2 * 2**30
_TIED = ("wte", "embed_tokens", "shared", "lm_head")
_BODIES = ("model.", "transformer.")


class _StreamedLinear(nn.Linear):
    read: Callable[[], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.read(), self.bias)


def load(checkpoint: Checkpoint, class_name: str, renames: Mapping[str, str] | None = None) -> Any:
    """By transformers' own names for the weights. `from_pretrained` would hold them all.

    Where a checkpoint names them otherwise, `renames` brings its names and the model's to one form.
    """
    try:
        with checkpoint.for_transformers() as folder:
            config = transformers.AutoConfig.from_pretrained(folder)
    except Exception as error:  # transformers has no one base class for its failures.
        raise cannot_load(checkpoint, error) from error
    files = WeightFiles.in_folder(checkpoint.with_weights())
    files.rename_starts(renames or {})

    def key_of(name: str) -> str:
        return _key(with_new_start(name, renames or {}), files)

    return build(checkpoint, class_name, config, files, key_of)


def build(
    checkpoint: Checkpoint,
    class_name: str,
    config: Any,
    files: WeightFiles,
    key_of: Callable[[str], str],
    experts: Callable[[str], object] | None = None,
) -> Any:
    """`key_of` gives a parameter's key in `files`.

    `experts` takes the key of a stack of experts, and gives what stands in for that parameter.
    """
    try:
        for part in (config, *(getattr(config, name) for name in config.sub_configs)):
            # These say how to call the model, not what it computes.
            part.update({"return_dict": True, "dtype": "float32", "output_attentions": False})
        with no_init_weights():  # So the parameters' memory is never touched.
            model = getattr(transformers, class_name)(config).requires_grad_(False).eval()
    except Exception as error:  # transformers has no one base class for its failures.
        raise cannot_load(checkpoint, error) from error
    streams = sum(one.nbytes for one in model.parameters()) > MOST_RESIDENT_BYTES
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        read = partial(files.read, key_of(name))
        if experts and path.endswith(".experts"):
            delattr(owner, leaf)
            setattr(owner, leaf, experts(key_of(name)))
        elif streams and type(owner) is nn.Linear and leaf == "weight":
            owner.__class__ = _StreamedLinear
            cast(_StreamedLinear, owner).read = read
        else:
            setattr(owner, leaf, nn.Parameter(read(), requires_grad=False))
    return model


def cannot_load(checkpoint: Checkpoint, error: Exception) -> TriptychError:
    return TriptychError(
        f"transformers cannot load {checkpoint.source} as the gate's reference ({error}); "
        "mend the checkpoint, or export with --skip-verify"
    )


def _key(name: str, files: WeightFiles) -> str:
    """A checkpoint may lack the body's prefix, and keeps tied weights under any of their names."""
    for key in (name, *(name.replace(body, "", 1) for body in _BODIES)):
        if key in files.entries:
            return key
    for table in _TIED:
        for key in files.entries:
            if f".{key}".endswith(f".{table}.weight"):
                return key
    raise TriptychError(f"the gate's reference needs the weight {name}, which the checkpoint lacks")
