"""What an export does with hidden states: its tasks, their defaults, and the layers on top."""

from dataclasses import dataclass, field

# Each gives one row for an item. A checkpoint's own pooling may join several, with "+".
SEQUENCE_POOLINGS = ("cls", "last", "mean", "max", "mean_sqrt_len", "weighted_mean")
TOKEN_POOLINGS = ("all", "step")
POOLINGS = SEQUENCE_POOLINGS + TOKEN_POOLINGS
SCORE_METHODS = ("cross", "cosine", "maxsim")


@dataclass(frozen=True)
class Dense:
    """A layer whose `NAME.weight`, and `NAME.bias` if it has one, are in the pooler's file.

    With `residual` its input is added to its output, through `NAME.residual` if there is one.
    """

    name: str
    in_width: int
    out_width: int
    activation: str = "identity"
    residual: bool = False


@dataclass(frozen=True)
class Head:
    """A classifier for the task `classify` or `token_classify`.

    `layer` is its last, after any in `before`. With none, it is part of the encoder's graph and
    does its own pooling. `dtype` is fp32, or `model` for the network's own precision.
    """

    task: str
    labels: list[str]
    activation: str
    logit_bias: float = 0.0
    layer: Dense | None = None
    dtype: str = "fp32"
    before: list[Dense] = field(default_factory=list)

    @property
    def layers(self) -> list[Dense]:
        return [*self.before, self.layer] if self.layer else []


@dataclass(frozen=True)
class PoolerSpec:
    """`max_tokens` is the checkpoint's own limit, where that is below the network's.

    `matryoshka` lists the `dimensions` that may be asked for; empty means any, and None none.
    `compares` says that the vectors were trained to be compared. Older exports have None.
    """

    normalize: bool = True
    projector: list[Dense] = field(default_factory=list)
    matryoshka: list[int] | None = None
    dimensions: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    include_prompt: bool = True
    max_tokens: int | None = None
    head: Head | None = None
    compares: bool | None = None
