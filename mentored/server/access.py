"""Who may use the server: the API key, and the refusal of web pages."""

import hashlib
import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mentored.server.errors import error_response
from mentored.spec.errors import shown

# Hosts that no web site can own. A site can point any name of its own at this machine.
_LOCAL_HOST = re.compile(r"(localhost|host\.docker\.internal|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.I)


@dataclass(frozen=True)
class Access:
    api_key: str | None
    origins: list[str]  # of the web pages that may call
    is_loopback: bool

    def refusal(self, path: str, headers: Headers) -> HTTPException | None:
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            message = f"web pages from {shown(origin)} may not call: see --allow-origin"
            return HTTPException(403, message)
        if self.api_key is None:
            if self.is_loopback and not _LOCAL_HOST.fullmatch(host):
                return HTTPException(403, f"serving the host {shown(host)} needs --api-key")
        elif path != "/health" and not _has_key(headers, self.api_key):
            message = "a wrong or missing API key: send the header Authorization: Bearer KEY"
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return None


@dataclass(frozen=True)
class AccessMiddleware:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.access.refusal(scope["path"], Headers(scope=scope))
        handler = self.app if refusal is None else error_response(refusal)
        await handler(scope, receive, send)


def _has_key(headers: Headers, key: str) -> bool:
    """Digests are compared, so that the time taken tells nothing, not even the key's length."""
    scheme, _, sent = headers.get("authorization", "").partition(" ")
    digests = (hashlib.sha256(each).digest() for each in (sent.encode("latin-1"), key.encode()))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"
