"""The supervisor's own calls to Triton, on the ports that callers reach only through the front."""

import http.client
import json
import secrets
from contextlib import closing
from dataclasses import dataclass, field

from triptych.servers.ports import Ports
from triptych_contract.errors import TriptychError

_PROBE_S = 2


@dataclass(frozen=True)
class PrivateHttp:
    """The secret is made for each run of Triton."""

    ports: Ports
    secret: str = field(default_factory=secrets.token_hex, repr=False)

    def is_ready(self) -> bool:
        return self._probe(self.ports.http, "/v2/health/ready") is not None

    def metrics(self) -> str | None:
        return self._probe(self.ports.metrics, "/metrics")

    def post(self, path: str) -> str:
        return self._request("POST", self.ports.http, path, timeout_s=None)

    def _probe(self, port: int, path: str) -> str | None:
        try:
            return self._request("GET", port, path, _PROBE_S)
        except TriptychError:
            return None

    def _request(self, method: str, port: int, path: str, timeout_s: float | None) -> str:
        with closing(http.client.HTTPConnection(self.ports.host, port, timeout_s)) as connection:
            try:
                connection.request(method, path, headers={"authorization": self.secret})
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            except (OSError, http.client.HTTPException) as error:
                raise TriptychError(f"Triton does not answer ({error})") from None
        if response.status != 200:
            raise TriptychError(json.loads(text)["error"] if text.startswith("{") else text)
        return text
