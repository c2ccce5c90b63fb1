"""Whether steps run on kernels. They are tried at load, and plain torch takes over on failure."""

import gc
import logging
from collections.abc import Callable
from typing import Protocol

from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.device.sampling import Activations, Race
from triptych_backend.runtime.protocol import DeviceLost, Export
from triptych_backend.runtime.torch.plain_steps import PagedModel, PlainSteps

_log = logging.getLogger(__name__)

# Takes whether something worked here, and gives whether it did on every rank.
AllAgree = Callable[[bool], bool]


class StepRunner(Protocol):
    description: str
    race: Race

    def run(self, batch: ForwardBatch) -> Activations: ...


def choose_steps(model: PagedModel, export: Export, all_agree: AllAgree) -> StepRunner:
    if not model.device.runs_kernels:
        return PlainSteps(model)

    def report(cause: object) -> None:
        try:
            model.device.mark()()
        except DeviceLost as error:  # After an illegal address, nothing runs in this process.
            raise DeviceLost(f"{cause}; --set gpu_kernels=0 serves without the kernels") from error
        _log.warning(
            "%s goes on with plain torch attention on %s, which is slower, because %s",
            export.manifest.name,
            model.device.name,
            cause,
        )

    steps = None
    # Importing, compiling and capturing each have errors of their own, with no common base.
    try:
        from triptych_backend.runtime.torch.kernel_check import check_kernels
        from triptych_backend.runtime.torch.kernel_steps import KernelSteps

        # This involves no other rank, so one that fails here leaves none of them waiting.
        check_kernels(model, export)
        steps = KernelSteps(model, export)
    except Exception as error:
        report(f"a kernel failed: {error!r}")
    if not all_agree(steps is not None) or steps is None:
        return PlainSteps(model)
    try:
        steps.warm_up()
    except Exception as error:
        report(f"a capture failed: {error!r}")
        steps = None
    if all_agree(steps is not None) and steps is not None:
        return steps
    del steps
    gc.collect()  # The buckets' graphs and buffers lie in reference cycles.
    return PlainSteps(model)
