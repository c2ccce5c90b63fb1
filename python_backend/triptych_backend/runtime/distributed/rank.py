"""One rank's process: load its share, then run the steps that the stage sends."""

import json
import os
import socket
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from torch import distributed

from triptych_backend.runtime.cores import usable_cores
from triptych_backend.runtime.device.hardware import on_the_device
from triptych_backend.runtime.distributed.group import JOIN_S, fingerprint
from triptych_backend.runtime.distributed.link import Link, RankStep
from triptych_backend.runtime.distributed.neighbours import TorchNeighbours
from triptych_backend.runtime.protocol import Export
from triptych_backend.runtime.sampling import StepOutput
from triptych_backend.runtime.torch.paged_network import PagedNetwork
from triptych_backend.runtime.torch.paged_runner import PagedRunner
from triptych_contract import layout
from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import Manifest, read_manifest
from triptych_contract.notices import log_as_notices
from triptych_contract.settings import Settings
from triptych_models.splitting import Partition, Split, SplitTable


def run_rank(repository: Path, name: str, leader: str, local_rank: int | None = None) -> NoReturn:
    """Without a `local_rank`, it is one of the remote ranks, which torchrun has numbered."""
    host, _, port = leader.rpartition(":")
    if not (host and port.isdecimal()):
        raise TriptychError(f"the leader must be HOST:PORT, not {quote(leader)}")
    if local_rank is None and "LOCAL_WORLD_SIZE" not in os.environ:
        raise TriptychError("a rank is started by torchrun: torchrun ... -m triptych rank ...")
    manifest = read_manifest(repository, name)
    try:
        store = distributed.TCPStore(host, int(port), timeout=timedelta(seconds=JOIN_S))
        settings = Settings().changed(json.loads(store.get("settings")))
        rank = _remote_number(settings) if local_rank is None else local_rank
        if store.get("export").decode() != fingerprint(manifest):
            raise TriptychError(f"{repository} holds another export of {name} than the server's")
        # Until then, one that has died can simply be replaced.
        if store.check([f"loaded/{other}" for other in range(settings.parallel.ranks)]):
            store.set("error", f"rank {rank} was restarted as the group formed")
            raise TriptychError(f"the group already has a rank {rank}")
        address = _address_towards(host, int(port))
        try:
            runner = _load(repository, manifest, settings, rank, store, address)
        except TriptychError as error:
            store.set("error", f"rank {rank}: {error}")
            raise
        _meet(store, "ready", rank, settings)
        link = Link(store, rank, settings.parallel.ranks, address, settings.parallel.rank_timeout_s)
        link.send(settings.parallel.ranks, runner.info)
        while True:
            step = link.receive(settings.parallel.ranks)
            output = (
                _run(runner, step, answers=rank == settings.parallel.ranks - 1) if step else None
            )
            link.send(settings.parallel.ranks, output)
    except RuntimeError as error:
        raise TriptychError(f"the rank has lost its group: {error}") from error


def _remote_number(settings: Settings) -> int:
    started = int(os.environ["WORLD_SIZE"])
    if started != settings.parallel.remote_ranks:
        raise TriptychError(
            f"torchrun started {started} ranks, and the server's remote_ranks is "
            f"{settings.parallel.remote_ranks}"
        )
    return settings.parallel.ranks - settings.parallel.remote_ranks + int(os.environ["RANK"])


def _address_towards(host: str, port: int) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # Sends nothing, and only looks the route up.
        return str(probe.getsockname()[0])


def _meet(store: distributed.Store, word: str, rank: int, settings: Settings) -> None:
    """Unlike a step, starting and loading may take long."""
    store.set(f"{word}/{rank}", "")
    store.wait([f"{word}/{other}" for other in range(settings.parallel.ranks)])


def _load(
    repository: Path,
    manifest: Manifest,
    settings: Settings,
    rank: int,
    store: distributed.Store,
    address: str,
) -> PagedRunner:
    gpu, here = rank, settings.parallel.ranks - settings.parallel.remote_ranks
    if rank >= here:
        gpu = int(os.environ["LOCAL_RANK"])
        here = int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        if here > gpus:
            raise TriptychError(f"{here} ranks on one host need as many GPUs, and it has {gpus}")
        torch.cuda.set_device(gpu)
    across, down = settings.parallel.tensor_parallel, settings.parallel.pipeline_parallel
    neighbours = TorchNeighbours(rank, settings)
    split = Split(
        width=Partition(index=rank % across, count=across),
        depth=Partition(index=rank // across, count=down),
        neighbours=neighbours,
    )
    hardware = replace(
        settings.hardware,
        threads=settings.hardware.threads or max(1, usable_cores() // here),
        cuda_graphs=settings.hardware.cuda_graphs and down == 1,
    )
    settings = replace(settings, hardware=hardware)
    export = Export(repository, manifest, settings)
    path = export.path("language_model", layout.MODULE_SUFFIX)
    with on_the_device(export) as device:
        network = PagedNetwork(path, device, split)
        stored = np.load(path.with_name(layout.TOKEN_EMBEDDINGS_FILE), mmap_mode="r")
        table = SplitTable(stored, split, network.types.stream, device.where)
        _meet(store, "loaded", rank, settings)
        neighbours.connect(store, address)
        return PagedRunner(network, table, export, device, neighbours.all_agree)


def _run(runner: PagedRunner, step: RankStep, answers: bool) -> StepOutput | None:
    runner.update_cache(step.cache_ops)
    runner.forward(step.forward)
    return runner.sample(step.sampling)() if answers else None


if __name__ == "__main__":
    log_as_notices()
    try:
        run_rank(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
    except TriptychError as failure:
        print(failure, file=sys.stderr, flush=True)
        os._exit(1)  # Closing a broken group in the usual way can wait for its timeout.
