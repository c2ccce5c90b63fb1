"""Who may call a port: those who have its key, and who address it by one of its own names."""

import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from triptych_contract.errors import quote

WRONG_KEY = "the API key is missing or wrong; send Authorization: Bearer KEY"


@dataclass(frozen=True)
class Access:
    """`hosts` are the names that it answers to beside loopback's own. None is for any name.

    A web page can make a browser call a port on loopback. Its `Origin` then names the page, and
    where the page's own name was made to resolve to loopback, so does its `Host`.
    """

    key: str | None = None
    hosts: tuple[str, ...] | None = ()

    def has_key(self, headers: Mapping[str, str]) -> bool:
        if self.key is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = secrets.compare_digest(given.strip().encode("latin-1"), self.key.encode())
        return same and scheme.lower() == "bearer"

    def foreign(self, headers: Mapping[str, str]) -> str | None:
        """Why a request is not meant for this server, or None if it is."""
        if self.hosts is None:
            return None
        for header, prefix in (("Host", "//"), ("Origin", "")):
            value = headers.get(header.lower())
            if value is not None and not _is_own(prefix + value, self.hosts):
                return (
                    f"the {header} {quote(value)} is not one of this server's names; "
                    "start the server with --allow-host NAME to add one"
                )
        return None


@lru_cache(maxsize=64)
def _is_own(url: str, hosts: tuple[str, ...]) -> bool:
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
        if name in hosts or name == "localhost":
            return True
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
