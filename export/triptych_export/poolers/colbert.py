"""Telling a ColBERT checkpoint, which would otherwise pass for a plain encoder."""

from triptych_contract.errors import TriptychError
from triptych_export.checkpoint import Checkpoint

_ARCHITECTURES = ("HF_ColBERT", "ColBERT")
_MARKER_KEYS = ("query_prefix", "document_prefix")


def refuse_colbert(checkpoint: Checkpoint) -> None:
    """It was trained on marked texts and padded queries, so it scores wrongly without them."""
    if sign := _sign_of_colbert(checkpoint):
        raise TriptychError(
            f"{checkpoint.source} is a ColBERT model ({sign}), and ColBERT's query and document "
            "markers and query padding are not implemented; to rerank, export a cross-encoder such "
            "as cross-encoder/ms-marco-MiniLM-L6-v2"
        )


def _sign_of_colbert(checkpoint: Checkpoint) -> str | None:
    """In the layouts of Stanford's ColBERT, of PyLate and of sentence-transformers."""
    for name in checkpoint.json("config.json").get("architectures") or []:
        if name in _ARCHITECTURES:
            return f"its architecture is {name}"
    sentence = checkpoint.json("config_sentence_transformers.json")
    if sentence.get("model_type") in ("ColBERT", "MultiVectorEncoder"):
        return f"its model_type is {sentence['model_type']}"
    for key in _MARKER_KEYS:
        if sentence.get(key):
            return f"it has a {key}"
    return None
