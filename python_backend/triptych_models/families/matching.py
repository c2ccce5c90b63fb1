"""Q-Formers that read text.

With BLIP-2's matching heads it is three networks that share its weights. InstructBLIP's is one.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from triptych_models.families import qformer
from triptych_models.layers import ops
from triptych_models.weight_map import Stored, WeightMap, layer


@dataclass(frozen=True)
class MatchingConfig(qformer.QFormerConfig):
    vocab_size: int = 30522
    max_position_embeddings: int = 512
    image_text_hidden_size: int = 256


class _Words(nn.Module):
    def __init__(self, config: MatchingConfig) -> None:
        super().__init__()
        self.ids = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        rows: Tensor = self.ids(ids) + self.positions(positions)
        return rows


class _TextBlock(qformer.Mlp):
    def __init__(self, config: MatchingConfig) -> None:
        super().__init__(config)
        self.attention = qformer.AttentionLayer(config, config.hidden_size)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.mlp(self.attention(x, x, mask))


class ImageBranch(nn.Module):
    def __init__(self, config: MatchingConfig) -> None:
        super().__init__()
        self.config = config
        self.qformer = qformer.QFormer(config)
        self.projection = nn.Linear(config.hidden_size, config.image_text_hidden_size)

    def forward(self, features: Tensor) -> Tensor:
        """[batch, tokens, vision width] -> a vector for each query, [batch, queries, width]."""
        vectors: Tensor = self.projection(self.qformer(features))
        return vectors


class TextBranch(nn.Module):
    def __init__(self, config: MatchingConfig) -> None:
        super().__init__()
        self.config = config
        self.words = _Words(config)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.blocks = nn.ModuleList(_TextBlock(config) for _ in range(config.num_hidden_layers))
        self.first = ops.Rows(0, 1)
        self.projection = nn.Linear(config.hidden_size, config.image_text_hidden_size)

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """ids [batch, tokens] -> [batch, 1, width]."""
        x = self.norm(self.words(ids, positions))
        for block in self.blocks:
            x = block(x, mask)
        vectors: Tensor = self.projection(self.first(x))
        return vectors


class Matcher(nn.Module):
    """One image against some texts. Queries and text meet in self-attention alone."""

    def __init__(self, config: MatchingConfig, out_width: int = 2) -> None:
        super().__init__()
        self.config = config
        count = config.num_query_tokens
        width = config.hidden_size
        layers = config.num_hidden_layers
        self.queries = ops.LearnedRows(count, width)
        self.words = _Words(config)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.blocks = nn.ModuleList(qformer.Block(config, index) for index in range(layers))
        # Nothing reads the text's tokens after the last self-attention.
        self.text = nn.ModuleList(qformer.Mlp(config) for _ in range(layers - 1))
        self.join = ops.Join(1)
        self.of_queries = ops.Rows(0, count)
        self.of_text = ops.Rows(count)
        # All the texts' queries look at the image as one sequence, so its keys are made once.
        self.as_one = ops.Reshape(1, -1, width)
        self.apart = ops.Reshape(-1, count, width)
        self.verdict = nn.Linear(width, out_width)

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor, features: Tensor) -> Tensor:
        """features [1, tokens, vision width] -> each query's logits, [batch, queries, 2]."""
        x = self.norm(self.join(self.queries(ids), self.words(ids, positions)))
        for block, text in zip(self.blocks, [*self.text, None], strict=True):
            assert isinstance(block, qformer.Block)
            both = block.among_queries(x, x, mask)
            x = self.apart(block.look(self.as_one(self.of_queries(both)), features))
            if isinstance(text, qformer.Mlp):
                x = self.join(x, text.mlp(self.of_text(both)))
        logits: Tensor = self.verdict(x)
        return logits


@dataclass(frozen=True)
class InstructedConfig(MatchingConfig):
    language_width: int = 4096


class InstructedQFormer(Matcher):
    """The same network, whose last layer gives the language model's rows in place of logits."""

    def __init__(self, config: InstructedConfig) -> None:
        super().__init__(config, out_width=config.language_width)


_WORDS = {
    "words.ids.weight": Stored("embeddings.word_embeddings.weight"),
    "words.positions.weight": Stored("embeddings.position_embeddings.weight"),
}


def image_branch_weights(config: MatchingConfig) -> WeightMap:
    inner = {f"qformer.{name}": one for name, one in qformer.weight_map(config).parameters.items()}
    return WeightMap(inner | layer("projection", "vision_projection"))


def text_branch_weights(config: MatchingConfig) -> WeightMap:
    parameters = (
        _WORDS | layer("norm", "qformer.layernorm") | layer("projection", "text_projection")
    )
    for index in range(config.num_hidden_layers):
        ours, theirs = f"blocks.{index}", f"qformer.encoder.layer.{index}"
        parameters |= qformer.attention_weights(f"{ours}.attention", f"{theirs}.attention")
        parameters |= qformer.mlp_weights(ours, theirs, "")
    # The contrastive loss's temperature, and a list of the positions.
    return WeightMap(parameters, ignored=("temp", r"embeddings\.position_ids"))


def matcher_weights(config: MatchingConfig) -> WeightMap:
    parameters = {**qformer.weight_map(config).parameters, **_WORDS, **layer("verdict", "itm_head")}
    for index in range(config.num_hidden_layers - 1):
        parameters |= qformer.mlp_weights(f"text.{index}", f"qformer.encoder.layer.{index}", "")
    return WeightMap(parameters)


def instructed_weights(config: InstructedConfig) -> WeightMap:
    parameters = {
        **matcher_weights(config).parameters,
        **WeightMap(_WORDS).under("qformer.").parameters,
        **layer("norm", "qformer.embeddings.layernorm"),
        **layer("verdict", "language_projection"),
    }
    last_text_mlp = (
        rf"qformer\.encoder\.layer\.{config.num_hidden_layers - 1}\.(intermediate|output)\..*"
    )
    return WeightMap(parameters, ignored=(last_text_mlp, r"qformer\.embeddings\.position_ids"))
