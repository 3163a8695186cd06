"""vLLM's `structured_outputs` request field."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from disagg.gateway.api.body import Body, Items
from disagg.gateway.chat import json_text
from disagg.gateway.chat.grammars.constraints import FIELDS

# This API's names for GenerateRequest's fields.
PARAMS = {field: f"structured_outputs.{field}" for field in FIELDS}
PARAMS["json_schema"] = "structured_outputs.json"
_Text = Annotated[str, Field(min_length=1)]


class StructuredOutputs(Body, extra="forbid"):
    json_schema: dict[str, Any] | _Text | None = Field(None, alias="json")
    json_object: bool = False
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    regex: _Text | None = None
    grammar: _Text | None = None
    # vLLM's options, at the values that describe what happens here.
    disable_fallback: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = (
            self.json_schema is not None,
            self.json_object,
            self.choice,
            self.regex,
            self.grammar,
        )
        if sum(map(bool, kinds)) != 1:
            raise ValueError("must have one of json, json_object, choice, regex and grammar")
        return self

    def fields(self) -> dict[str, Any]:
        """The fields of a GenerateRequest."""
        schema = {"type": "object"} if self.json_object else self.json_schema
        text = json_text.dumps(schema) if isinstance(schema, dict) else schema
        return self.model_dump(include=set(FIELDS)) | {"json_schema": text}
