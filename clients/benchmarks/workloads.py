"""The usual lengths of what is timed, and transformers as a GPU's peer."""

import time
from collections.abc import Sequence
from typing import Any

import torch

PROMPT_TOKENS = 32
NEW_TOKENS = 64


@torch.inference_mode()
def through_transformers(model: Any, prompts: Sequence[list[int]], new_tokens: int) -> float:
    """Tokens/s in its best case: the prompts come as one batch, with no padding and no server."""
    start = time.perf_counter()
    batch = torch.tensor(prompts, device=model.device)
    output = model.generate(
        batch,
        attention_mask=torch.ones_like(batch),
        do_sample=False,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        pad_token_id=model.config.eos_token_id,
    )
    num_tokens: int = output[:, batch.shape[1] :].cpu().numel()
    return num_tokens / (time.perf_counter() - start)
