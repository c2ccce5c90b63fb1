"""The API's process, as the supervisor starts it."""

import signal
import threading

from triptych.openai_api.running import api_server
from triptych.servers.children import inherited
from triptych.servers.draining import DRAIN_SIGNAL


def main() -> None:
    (triton_url, access), (listener,) = inherited()
    draining = threading.Event()
    signal.signal(DRAIN_SIGNAL, lambda *_: draining.set())
    api_server(listener, triton_url, access, draining).run([listener])


if __name__ == "__main__":
    main()
