"""How a server takes its leave."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

# It tells the API's process to fail /health from then on.
DRAIN_SIGNAL = signal.SIGUSR1


@dataclass(frozen=True)
class Drain:
    """`begin` is called first.

    New requests are still served for `delay_s`, while a balancer notices. Those that are left then
    have `timeout_s` to finish.
    """

    delay_s: float = 0
    timeout_s: float = 5
    begin: Callable[[], None] = lambda: None
