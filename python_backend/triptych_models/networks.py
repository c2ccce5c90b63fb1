"""Finding a network by the name that the torch runtime stored it under."""

from collections.abc import Callable

from torch import nn

from triptych_contract.language_families import LANGUAGE_FAMILIES
from triptych_models.families import clip, connectors, flow, image_head, matching, qformer, sam, vit
from triptych_models.family import load_family

# Each with its config class. A language model's networks come from its registry entry.
_VISION_NETWORKS: list[tuple[Callable[..., nn.Module], type]] = [
    (clip.TextTower, clip.TextTowerConfig),
    (connectors.MlpConnector, connectors.MlpConfig),
    (connectors.ShuffleConnector, connectors.ShuffleConfig),
    (flow.Flow, flow.FlowConfig),
    (image_head.ImageHead, image_head.ImageHeadConfig),
    (matching.InstructedQFormer, matching.InstructedConfig),
    (matching.ImageBranch, matching.MatchingConfig),
    (matching.Matcher, matching.MatchingConfig),
    (matching.TextBranch, matching.MatchingConfig),
    (qformer.QFormer, qformer.QFormerConfig),
    (sam.Sam, sam.SamConfig),
    (vit.Vit, vit.VitConfig),
]


def stored_network(name: str) -> tuple[Callable[..., nn.Module], type]:
    """The module class of this name, and its config class."""
    networks = list(_VISION_NETWORKS)
    for family in map(load_family, LANGUAGE_FAMILIES):
        networks.append((family.network, family.config_class))
        if family.source_encoder:
            networks.append((family.source_encoder.network, family.config_class))
    by_name = {network.__name__: (network, config_class) for network, config_class in networks}
    return by_name[name]
