"""A decoder on a paged cache, with one forward pass for all of a step's tokens."""

from collections.abc import Callable, Sequence

import torch

from triptych_backend.runtime import memory
from triptych_backend.runtime.attention.backend import PagedCache
from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.cache_ops import CacheOp, CopyBlock
from triptych_backend.runtime.device.embedding import Table
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.sampling import Activations, DeviceSampler
from triptych_backend.runtime.protocol import Export, RunnerInfo
from triptych_backend.runtime.sampling import SamplingBatch, StepOutput
from triptych_backend.runtime.torch.choosing import AllAgree, choose_steps
from triptych_backend.runtime.torch.paged_network import PagedNetwork
from triptych_backend.runtime.torch.plain_steps import PagedModel


class PagedRunner:
    """On a rank, it is a part of the model, and `all_agree` asks the other ranks."""

    def __init__(
        self,
        network: PagedNetwork,
        table: Table,
        export: Export,
        device: Device,
        all_agree: AllAgree = bool,
    ) -> None:
        settings = export.settings
        self._device = device
        self._depth = settings.parallel.pipeline_parallel
        self._sampler = DeviceSampler(settings.batching.max_batch_sequences, device)
        num_blocks = memory.cache_blocks(export, network.token_bytes, device.cache_bytes(export))
        self._cache = PagedCache(network.layers, num_blocks, network.types.products, device)
        model = PagedModel(
            network=network,
            table=table,
            cache=self._cache,
            last_tokens=self._sampler.last_tokens,
            device=device,
        )
        self._steps = choose_steps(model, export, all_agree)
        self._sampler.race = self._steps.race
        # A GPU's cache is all taken at once, so any free block may as well keep its prefix.
        every_free_block = num_blocks if device.works_apart else None
        whole_token_bytes = network.token_bytes * settings.parallel.ranks
        self.info = RunnerInfo(
            device=f"{device.name} with {self._steps.description}",
            num_blocks=num_blocks,
            paged=True,
            max_cached_blocks=memory.prefix_blocks(settings, whole_token_bytes, every_free_block),
            runs_ahead=device.works_apart,
            weight_bytes=network.weight_bytes + table.nbytes,
        )

    def update_cache(self, ops: Sequence[CacheOp]) -> None:
        if copies := [op for op in ops if isinstance(op, CopyBlock)]:
            with self._device.active():
                self._cache.copy(copies)

    def forward(self, batch: ForwardBatch) -> None:
        with self._device.active():
            if self._depth == 1:
                self._computed = self._steps.run(batch)
            else:
                self._computed = self._run_in_parts(batch)

    def sample(self, batch: SamplingBatch) -> Callable[[], StepOutput]:
        return self._sampler.sample(self._computed, batch)

    def _run_in_parts(self, batch: ForwardBatch) -> Activations:
        """A part for each depth of a pipeline, so that all its ranks have one to work on."""
        logits, likeliest, finite, hidden = [], [], [], []
        for part in batch.split(self._depth):
            computed = self._steps.run(part)
            count = int(part.num_logits.sum())
            # The next part overwrites the buffer of logits.
            logits.append(computed.logits[:count].clone())
            likeliest.append(computed.likeliest[:count])
            finite.append(computed.finite)
            if computed.hidden is not None:
                hidden.append(computed.hidden)
        return Activations(
            logits=torch.cat(logits),
            likeliest=torch.cat(likeliest),
            finite=torch.cat(finite),
            hidden=torch.cat(hidden) if hidden else None,
        )
