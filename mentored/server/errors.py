"""Failures, in OpenAI's form."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from mentored.spec.errors import MentoredError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def error_body(error: Exception) -> dict[str, Any]:
    """Clients retry a 5xx, so whatever the request itself caused is a 4xx."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, MentoredError):
        status, message = 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, message = 499, "the client has left"
    else:
        status, message = 500, f"the server failed with {type(error).__name__}: see its log"
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_response(error: Exception) -> JSONResponse:
    body = error_body(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(body, body["error"]["code"], headers)
