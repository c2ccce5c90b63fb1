"""How a server takes its leave."""

import threading
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Drain:
    """Once it has `begun`, the API's /health fails.

    New requests are still served for `delay_s`, while a balancer notices. Those that are left then
    have `timeout_s` to finish.
    """

    delay_s: float = 0
    timeout_s: float = 5
    begun: threading.Event = field(default_factory=threading.Event)
