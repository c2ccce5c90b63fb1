"""`NAME_pooling`: the language model's pooled rows -> vectors and classes.

The language model's stage does the pooling itself, so that only the rows that are wanted travel.
"""

import dataclasses
import json
from collections.abc import Sequence

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.context import Context
from triptych_backend.inputs.request import Inputs
from triptych_backend.pooling.heads import Finish, Heads
from triptych_backend.pooling.methods import Pooling
from triptych_contract.errors import InvalidRequest, RequestError, quote
from triptych_contract.pooler import POOLINGS, SEQUENCE_POOLINGS
from triptych_contract.tensors import POOLED


def write_options(pooling: Pooling, finish: Finish) -> str:
    """One string, so that a stored ensemble needs no new tensor for a new option."""
    return json.dumps(
        [dataclasses.astuple(pooling), [finish.classify, finish.columns, finish.dimensions]]
    )


def read_options(inputs: Inputs, prefix: str) -> tuple[Pooling, Finish]:
    """`NAME_encode` has checked them, but any caller can set these inputs."""
    (text,) = inputs.texts(f"{prefix}_pooling", "max_items")
    activate = inputs.flag(f"{prefix}_normalize")
    if text in POOLINGS:
        return Pooling(text), Finish(activate=activate)
    try:
        (method, skip, tag), (classify, columns, dimensions) = json.loads(text)
        numbers = [skip, tag or 0, dimensions or 0, *(columns or ())]
        known = method in POOLINGS or set(method.split("+")) <= set(SEQUENCE_POOLINGS)
        if known and len(method) < 100 and all(type(n) is int and n >= 0 for n in numbers):
            finish = Finish(
                classify=bool(classify), activate=activate, columns=columns, dimensions=dimensions
            )
            return Pooling(method=method, skip=skip, step_tag_id=tag), finish
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise InvalidRequest(
        f"{prefix}_pooling must be one of {', '.join(POOLINGS)}, not {quote(text)}"
    )


class PoolingStage:
    def __init__(self, context: Context) -> None:
        self._settings = context.settings
        self._heads = Heads.load(context.repository, context.manifest)

    def metrics(self) -> dict[str, int]:
        return {}

    def run(self, requests: Sequence[Tensors]) -> list[Tensors | RequestError]:
        return [{POOLED.name: self._finish(Inputs(one, self._settings))} for one in requests]

    def _finish(self, inputs: Inputs) -> Floats:
        _, finish = read_options(inputs, "hidden")
        states = inputs.tensors["hidden_states"]
        # `step` can leave no rows at all.
        return self._heads(
            inputs.floats("hidden_states", (-1, -1)) if len(states) else states, finish
        )
