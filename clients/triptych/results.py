"""What the client returns. The fields are the models' outputs, and keep their meaning."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from triptych_contract.errors import InvalidRequest

Outputs = dict[str, npt.NDArray[Any]]


@dataclass(frozen=True)
class Generation:
    """A whole answer, or one piece of a stream. What was not asked for is None."""

    text: str
    token_ids: list[int]
    finish_reason: str
    num_input_tokens: int
    num_output_tokens: int
    token_logprobs: list[float] | None = None
    token_texts: list[str] | None = None
    top_token_ids: list[list[int]] | None = None
    top_token_logprobs: list[list[float]] | None = None
    top_token_texts: list[list[str]] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_token_logprobs: list[float] | None = None
    prompt_token_texts: list[str] | None = None
    prompt_top_token_ids: list[list[int]] | None = None
    prompt_top_token_logprobs: list[list[float]] | None = None
    prompt_top_token_texts: list[list[str]] | None = None

    @staticmethod
    def read(outputs: Outputs) -> "Generation":
        if "finish_reason" not in outputs:
            raise InvalidRequest("that model does not generate; name the export itself")
        # A newer server may send outputs that this client has no field for.
        values = {n: a.tolist() for n, a in outputs.items() if n in Generation.__annotations__}
        for scalar in ("finish_reason", "num_input_tokens", "num_output_tokens"):
            values[scalar] = values[scalar][0]
        return Generation(text=outputs["text_output"][0], **values)


@dataclass(frozen=True)
class Encoding:
    """`output` is [rows, width] for all items; `offsets` is [rows, 2], or empty."""

    output: npt.NDArray[np.float32]
    row_counts: list[int]
    num_input_tokens: list[int]
    offsets: npt.NDArray[np.int32]

    @staticmethod
    def read(outputs: Outputs) -> "Encoding":
        counts = outputs["row_counts"].tolist(), outputs["num_input_tokens"].tolist()
        return Encoding(outputs["output"], *counts, outputs["offsets"])

    def per_item(self) -> list[npt.NDArray[np.float32]]:
        return np.split(self.output, np.cumsum(self.row_counts)[:-1])
