"""Who may ask: holders of a key, and no web page unless its origin is listed."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers

from llmlab.errors import ServerError

PUBLIC = {"/health", "/v1/health", "/models", "/v1/models"}  # as in llama-server


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, repr=False)
class Guard:
    keys: Collection[str]
    origins: Collection[str]
    hosts: Collection[str]  # the names that it answers to, beside those of loopback

    def check(self, path: str, headers: Headers) -> None:
        # A web page can point its own name at 127.0.0.1. It then sends no Origin, but that name.
        host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").lower()
        if not is_loopback(host) and not {host, "*"} & {*self.hosts}:
            advice = "To allow it, start the server with --allowed-hosts."
            raise ServerError(
                f"This server does not answer to the name {host!r:.200}. {advice}", 403
            )
        # A browser would hide the reply from such a page, but it would still send the request.
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & {*self.origins}:
            advice = "To allow it, start the server with --cors-origins."
            raise ServerError(f"The origin {origin!r:.200} may not use this server. {advice}", 403)
        if self.keys and path not in PUBLIC and not self._has_key(headers):
            raise ServerError("Invalid API Key. Send it as: Authorization: Bearer KEY", 401)

    def _has_key(self, headers: Headers) -> bool:
        given = headers.get("authorization") or headers.get("x-api-key", "")
        given = given[7:] if given.lower().startswith("bearer ") else given
        return any(hmac.compare_digest(given.strip().encode(), key.encode()) for key in self.keys)
