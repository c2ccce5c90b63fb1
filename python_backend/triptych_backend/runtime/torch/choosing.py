"""Whether steps run on kernels. They are tried at load, and plain torch takes over on failure."""

import logging
from collections.abc import Callable
from typing import Protocol

from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.device.sampling import Activations
from triptych_backend.runtime.protocol import Export
from triptych_backend.runtime.torch.plain_steps import PagedModel, PlainSteps

_log = logging.getLogger(__name__)

# Takes whether something worked here, and gives whether it did on every rank.
AllAgree = Callable[[bool], bool]


class Steps(Protocol):
    description: str

    def run(self, batch: ForwardBatch) -> Activations: ...


def choose_steps(model: PagedModel, export: Export, all_agree: AllAgree) -> Steps:
    if not model.device.runs_kernels:
        return PlainSteps(model)

    def report(cause: object) -> None:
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
    if not all_agree(steps is not None) or steps is None:
        return PlainSteps(model)
    return steps
