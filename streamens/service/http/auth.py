"""Access control for the endpoints that expose the model: the page and `/predict`."""

import base64
import contextlib
import hmac
import ipaddress
import os

from starlette.exceptions import HTTPException
from starlette.requests import Request

TOKEN_VARIABLE = "STREAMENS_HTTP_TOKEN"
_CHALLENGE_HEADERS = {"WWW-Authenticate": 'Basic realm="streamens", Bearer realm="streamens"'}


class AccessPolicy:
    """Requires the token in `TOKEN_VARIABLE` if it is set, and otherwise a loopback address."""

    def __init__(self, listens_on_loopback: bool) -> None:
        self._listens_on_loopback = listens_on_loopback
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip().encode()

    def authorize_request(self, request: Request) -> None:
        """Raise an HTTPException with status 401 or 403 unless `request` is allowed."""
        if self._token:
            if not hmac.compare_digest(_extract_token(request), self._token):
                raise HTTPException(401, "the token is missing or incorrect", _CHALLENGE_HEADERS)
        elif not self._listens_on_loopback:
            message = f"a non-loopback listen address requires a token; set {TOKEN_VARIABLE}"
            raise HTTPException(401, message, _CHALLENGE_HEADERS)
        elif not is_loopback(request.url.hostname):
            # Prevents DNS rebinding, where another site's host name resolves to loopback.
            raise HTTPException(403, f"use a loopback address, or set {TOKEN_VARIABLE}")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _extract_token(request: Request) -> bytes:
    """Return the bearer token or the basic-authentication password, or b"" if there is none."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":  # A browser can only send the token as a password.
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
