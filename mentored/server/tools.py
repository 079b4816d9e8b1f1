"""The tools that a request offers, and the grammar of a call that it insists on."""

from typing import Any, Literal

from pydantic import ConfigDict

from mentored.server.bodies import Body


class _Function(Body):
    model_config = ConfigDict(extra="allow")
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"]
    function: _Function

    def as_given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


def call_schema(tools: list[Tool]) -> dict[str, Any]:
    """One call of any of the tools, as JSON with a name and arguments."""
    calls = []
    for index, tool in enumerate(tools):
        parameters = tool.function.parameters or {"additionalProperties": False}
        # With an $id of its own, a nested schema's references still start from its own root.
        arguments = {"type": "object", **parameters, "$id": f"urn:tool:{index}"}
        properties = {"name": {"const": tool.function.name}, "arguments": arguments}
        shape = {"properties": properties, "required": list(properties)}
        calls.append({"type": "object", **shape, "additionalProperties": False})
    return {"anyOf": calls}
