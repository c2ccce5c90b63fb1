"""`triptych bridge`: training a bridge."""

from pathlib import Path
from typing import Annotated

from typer import Option


def bridge(
    data: Annotated[Path, Option(help="Captioned images, in the imagefolder layout.")],
    out: Annotated[Path, Option(help="The bridge's folder. An unfinished one is resumed.")],
    vision: Annotated[str, Option(help="A ViT checkpoint.")] = "google/vit-base-patch16-224",
    language_model: Annotated[str, Option(help="A GPT-2 checkpoint.")] = "openai-community/gpt2",
    qformer_epochs: Annotated[int, Option(min=0, help="Epochs of the Q-Former alone.")] = 3,
    epochs: Annotated[int, Option(min=1, help="Epochs through the language model.")] = 5,
) -> None:
    """Train a Q-Former and projection between a frozen vision encoder and language model.

    Example: triptych bridge --data photos --out my-bridge
    """
    from triptych_export.bridge.train import TrainingOptions, describe, train_bridge

    options = TrainingOptions(
        vision=vision, language_model=language_model, qformer_epochs=qformer_epochs, epochs=epochs
    )
    print(describe(train_bridge(data, out, options)))
    print(f"Saved the bridge in {out}, which is a SOURCE for export and serve")
