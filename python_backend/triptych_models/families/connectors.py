"""From a tower's features to the rows that a language model reads, without a Q-Former."""

from dataclasses import dataclass

from torch import Tensor, nn

from triptych_models.layers import ops


@dataclass(frozen=True, kw_only=True)
class ShuffleConfig:
    patches_per_side: int
    vision_width: int
    scale_factor: int
    language_width: int


class ShuffleConnector(nn.Module):
    """Idefics3's: neighbouring patches become one token."""

    def __init__(self, config: ShuffleConfig) -> None:
        super().__init__()
        self.config = config
        factor = config.scale_factor
        self.shuffle = ops.PixelShuffle(config.patches_per_side, config.vision_width, factor)
        self.linear = nn.Linear(config.vision_width * factor**2, config.language_width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        rows: Tensor = self.linear(self.shuffle(features))
        return rows


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    vision_width: int
    language_width: int
    # 1 leaves a class token out.
    first_token: int
    activation: str
    bias: bool


class MlpConnector(nn.Module):
    """LLaVA's: each patch becomes one token."""

    def __init__(self, config: MlpConfig) -> None:
        super().__init__()
        self.config = config
        self.kept = ops.Rows(config.first_token)
        self.up = nn.Linear(config.vision_width, config.language_width, config.bias)
        self.activation = ops.Activation(config.activation)
        self.out = nn.Linear(config.language_width, config.language_width, config.bias)

    def forward(self, features: Tensor) -> Tensor:
        rows: Tensor = self.out(self.activation(self.up(self.kept(features))))
        return rows
