"""The Responses API's tools, as the plain functions that chat templates know."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from disagg.gateway.api.body import Items
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.tolerance import Ignored, Tolerant, by_type, log_ignored
from disagg.gateway.chat import json_text
from disagg.v1 import inference_pb2 as pb

TOOL_SEARCH = "tool_search"
_INPUT_SCHEMA = dict(type="object", properties={"input": {"type": "string"}}, required=["input"])


class FunctionTool(Tolerant):
    type: str
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def definition(self) -> pb.Tool:
        parameters = "" if self.parameters is None else json_text.dumps(self.parameters)
        return pb.Tool(description=self.description, parameters=parameters, strict=self.strict)


class ToolSearch(FunctionTool):
    """A search for more tools. It is a function if the client runs it, and else a hosted tool."""

    name: str = Field(TOOL_SEARCH, exclude=True)
    execution: str = "server"


class InputFormat(Tolerant):
    type: str
    syntax: str = ""
    definition: str = ""


class CustomTool(Tolerant):
    """A tool that takes free text. The model sees a function with one string, `input`."""

    type: str
    name: str = Field(min_length=1)
    description: str = ""
    format: InputFormat | None = None

    def definition(self) -> pb.Tool:
        lines = [self.description, "Give the tool's whole raw input as the string `input`."]
        if self.format and self.format.definition:
            lines += [f"It must follow this {self.format.syntax} grammar:", self.format.definition]
        description = "\n".join(filter(None, lines))
        return pb.Tool(description=description, parameters=json_text.dumps(_INPUT_SCHEMA))


_CALLABLE = dict(function=FunctionTool, custom=CustomTool)


class Namespace(Tolerant):
    type: str
    name: str = Field(min_length=1)
    description: str = ""
    tools: Items[Annotated[Any, by_type(_CALLABLE, Ignored)]]


Tool = Annotated[
    Any, by_type(_CALLABLE | dict(namespace=Namespace, tool_search=ToolSearch), Ignored)
]


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str = ""


def flat_name(name: str, namespace: str) -> str:
    """A tool's name in the prompt."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    """A request's tools, by their names in the prompt."""

    def __init__(self) -> None:
        self.definitions: dict[str, pb.Tool] = {}
        self.callees: dict[str, Callee] = {}

    def add(self, tools: Iterable[Tool], namespace: str = "") -> list[str]:
        """Returns their names. A tool that is given again keeps its place in the prompt."""
        names = list[str]()
        for tool in tools:
            if isinstance(tool, Namespace):
                names += self._add_namespace(tool)
            elif is_hosted(tool):
                log_ignored("tool", tool.type)
            else:
                name, callee = (
                    flat_name(tool.name, namespace),
                    Callee(tool.type, tool.name, namespace),
                )
                if self.callees.setdefault(name, callee) != callee:
                    raise ApiError(f"tools has two different tools named {name:.80}", "tools")
                self.definitions[name] = definition = tool.definition()
                definition.name = name
                names.append(name)
        return names

    def _add_namespace(self, namespace: Namespace) -> list[str]:
        names = self.add(namespace.tools, namespace.name)
        if names and namespace.description:  # once, since it can be long
            first, prefix = self.definitions[names[0]], flat_name("", namespace.name)
            first.description += f"\n\nAbout the tools named {prefix}*: {namespace.description}"
        return names


def is_hosted(tool: Tool) -> bool:
    """Whether only OpenAI can run the tool, or only its models know how to call it."""
    return isinstance(tool, Ignored) or (
        isinstance(tool, ToolSearch) and tool.execution != "client"
    )
