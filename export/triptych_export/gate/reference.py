"""transformers' own models, holding a source's weights. Nothing here uses our networks or maps."""

from typing import Any

import torch
import transformers

from triptych_export.checkpoint import Checkpoint
from triptych_export.gate import streamed
from triptych_export.language_models import entry_for
from triptych_export.poolers.classifier import head_task
from triptych_models.family import load_family

transformers.utils.logging.disable_progress_bar()


def language_model(checkpoint: Checkpoint) -> Any:
    """Options that say how to call the model, rather than what it computes, are overruled."""
    family = load_family(entry_for(checkpoint, checkpoint.config()))
    # A classifier has no vocabulary head of its own.
    tied: Any = {"tie_word_embeddings": True} if head_task(checkpoint.config()) else {}
    try:
        with checkpoint.for_transformers() as folder:
            return getattr(transformers, family.reference_class).from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="sdpa",
                return_dict=True,
                output_attentions=False,
                generation_config=transformers.GenerationConfig(),
                **tied,
            )
    except Exception as error:  # transformers has no one base class for its failures.
        raise streamed.cannot_load(checkpoint, error) from error


def streamed_language_model(checkpoint: Checkpoint) -> Any:
    """Where its family allows, a large one reads each layer's weights only as that layer runs."""
    family = load_family(entry_for(checkpoint, checkpoint.config()))
    if family.streams_reference:
        return streamed.load(checkpoint, family.reference_class)
    return language_model(checkpoint)
