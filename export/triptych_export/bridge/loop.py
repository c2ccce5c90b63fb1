"""A training loop that can be stopped at any moment and gives the same weights when resumed."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from triptych_export.bridge.features import fast_arithmetic
from triptych_export.progress import say, track

_SAVE_EVERY_S = 60


@dataclass(frozen=True)
class Phase:
    name: str
    epochs: int
    batch_size: int
    peak_rates: Sequence[tuple[nn.Module, float]]
    loss: Callable[[list[int]], Tensor]


def run_phase(phase: Phase, num_examples: int, state_path: Path) -> Iterator[int]:
    """Train, yielding the number of each epoch as it ends."""
    modules = nn.ModuleList(module for module, _ in phase.peak_rates)
    optimizer = torch.optim.AdamW([{"params": m.parameters()} for m in modules], fused=True)
    steps_per_epoch = math.ceil(num_examples / phase.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        [rate for _, rate in phase.peak_rates],
        total_steps=max(10, phase.epochs * steps_per_epoch),
    )
    if state_path.exists():
        state = torch.load(state_path, weights_only=True)
        modules.load_state_dict(state["modules"])
        optimizer.load_state_dict(state["optimizer"])
        schedule.load_state_dict(state["schedule"])
        say(f"{phase.name}: resuming after step {schedule.last_epoch}")

    saved_at = time.monotonic()
    for epoch in range(schedule.last_epoch // steps_per_epoch, phase.epochs):
        order = torch.randperm(num_examples, generator=torch.Generator().manual_seed(epoch))
        batches = order.split(phase.batch_size)[schedule.last_epoch % steps_per_epoch :]
        for batch in track(batches, f"{phase.name}, epoch {epoch + 1} of {phase.epochs}"):
            torch.manual_seed(schedule.last_epoch)
            with fast_arithmetic():
                loss = phase.loss(batch.tolist())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if batch is batches[-1] or time.monotonic() - saved_at > _SAVE_EVERY_S:
                state = {
                    "modules": modules.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "schedule": schedule.state_dict(),
                }
                torch.save(state, state_path.with_suffix(".partial"))
                state_path.with_suffix(".partial").replace(state_path)
                saved_at = time.monotonic()
        yield epoch + 1
