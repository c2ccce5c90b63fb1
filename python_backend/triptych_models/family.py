"""What the model file of a family of language models tells the rest of Triptych."""

import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from triptych_contract.language_families import Entry
from triptych_models.weight_map import WeightMap


@dataclass(frozen=True, kw_only=True)
class DecoderSizes:
    """What the engine needs to know of a decoder. The last three size its cache."""

    vocab_size: int
    context_tokens: int
    width: int
    num_layers: int
    num_kv_heads: int
    head_size: int


class DecoderConfig(Protocol):
    """A frozen dataclass. The torch runtime stores its fields, so they hold only JSON's types."""

    def sizes(self) -> DecoderSizes: ...


Config = TypeVar("Config", bound=DecoderConfig)


@dataclass(frozen=True, kw_only=True)
class SourceEncoder(Generic[Config]):
    """The network that reads the prompt, in a family whose decoder only writes the answer."""

    network: Callable[[Config], nn.Module]
    weight_map: Callable[[Config], WeightMap]


@dataclass(frozen=True, kw_only=True)
class LanguageFamily(Generic[Config]):
    """A model file builds one of these, as `FAMILY`. The registry names the file."""

    config_class: type[Config]
    # Takes the values of config.json.
    read_config: Callable[[Mapping[str, Any]], Config]
    # Takes the same values, and says why the network cannot honour them, or gives None. Such a
    # checkpoint is served as an encoder: it embeds and classifies, and does not generate.
    not_implemented: Callable[[Mapping[str, Any]], str | None]
    # A module class. The torch runtime stores its name, so that can never change.
    network: Callable[[Config], nn.Module]
    # Also takes the names of the checkpoint's tensors.
    weight_map: Callable[[Config, Collection[str]], WeightMap]
    # The class of transformers that the fidelity gate compares the export with.
    reference_class: str
    # Whether the gate reads that class's weights layer by layer. If not, it uses from_pretrained.
    streams_reference: bool = True
    # The tokens that are meant when config.json names none.
    usual_bos_id: int | None = None
    usual_eos_id: int | None = None
    source_encoder: SourceEncoder[Config] | None = None


def load_family(entry: Entry) -> LanguageFamily[Any]:
    model_file = importlib.import_module(f"triptych_models.families.{entry.model_file}")
    family: LanguageFamily[Any] = model_file.FAMILY
    return family
