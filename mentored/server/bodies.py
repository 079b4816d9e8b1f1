"""Read a request's JSON body within the limits, and check its shape."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from mentored.server import limits
from mentored.spec.errors import MentoredError, shown

_TOO_DEEP = f"the body nests deeper than {limits.NESTING} levels"


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


_Body = TypeVar("_Body", bound=Body)


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {limits.BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_body(body: bytes, shape: type[_Body]) -> _Body:
    """A field that is null counts as unset."""
    fields = parse_json(body, "the body")
    if not isinstance(fields, dict):
        raise MentoredError(f"the body must be a JSON object, not {shown(fields)}")
    try:
        return shape.model_validate(without_nulls(fields))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part)[:60] for part in first["loc"])
        raise MentoredError(f"{place}: {first['msg']}") from None


def parse_json(text: bytes | str, what: str) -> Any:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        too_deep = "recursion limit" in str(error)
        raise MentoredError(_TOO_DEEP if too_deep else f"{what} is not JSON: {error}") from None
    level = [value]
    for _ in range(limits.NESTING):
        level = [child for parent in level for child in _containers_in(parent)]
    if level:
        raise MentoredError(_TOO_DEEP)
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _containers_in(value: Any) -> list[Any]:
    if not isinstance(value, dict | list):
        return []
    children = value.values() if isinstance(value, dict) else value
    return [child for child in children if isinstance(child, dict | list)]
