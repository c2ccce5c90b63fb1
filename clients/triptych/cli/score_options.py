"""What `classify`, `score` and `rerank` share."""

from typing import Annotated

from typer import Option

Method = Annotated[str | None, Option(help="cross, cosine or maxsim. Default: the checkpoint's.")]
Activation = Annotated[bool, Option(help="Apply the softmax or sigmoid that the checkpoint names.")]
