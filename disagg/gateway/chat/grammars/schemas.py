"""Converts JSON Schemas to llguidance grammar rules, within size limits."""

import json
import re
from typing import Any

from llguidance import LLMatcher

MAX_SCHEMA_BYTES = 256 << 10
MAX_PROPERTIES = 1024  # of one object, whose time to compile grows with their square
# The library follows references by recursion, and a long chain would overflow its stack.
MAX_REFERENCE_LEVELS = 1500

Schema = dict[str, Any]

# With flexible whitespace, a model can generate whitespace for ever.
_LAYOUT = dict(whitespace_flexible=False, item_separator=", ?", key_separator=": ?")


class SchemaError(Exception):
    """A schema that structured output cannot enforce."""


def json_rule(schema: Schema, strict: bool = True) -> str:
    """The grammar rule for a schema. Unless `strict`, unsupported keywords are ignored."""
    check_shape(schema)
    options = _LAYOUT | dict(lenient=not strict, coerce_one_of=not strict)
    return "%json " + json.dumps(schema | {"x-guidance": options})


def check_size(*sources: str) -> None:
    if (size := sum(len(source.encode()) for source in sources)) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"{size} bytes of schema; the limit is {MAX_SCHEMA_BYTES}")


def check_grammar(grammar: str) -> None:
    if message := LLMatcher.validate_grammar(grammar):
        # The rest is a place in the grammar, which the client has never seen.
        raise SchemaError(re.sub(r"^at \d+\(\d+\): ", "", message.partition("\n")[0]))


def check_shape(schema: Schema) -> None:
    """Limits properties and $ref depth. No $ref chain is longer than the sum of their depths."""
    deepest: dict[tuple[int, str], int] = {}  # by the resource that it is in, and its text
    stack: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while stack:
        node, level, resource = stack.pop()
        if isinstance(node, dict):
            if any(isinstance(node.get(key), str) for key in ("$id", "id")):
                resource = id(node)
            if isinstance(target := node.get("$ref"), str):
                deepest[resource, target] = max(level, deepest.get((resource, target), 0))
            for names in (node.get("properties"), node.get("required")):
                if isinstance(names, dict | list) and len(names) > MAX_PROPERTIES:
                    raise SchemaError(f"{len(names)} properties; the limit is {MAX_PROPERTIES}")
            node = list(node.values())
        if isinstance(node, list):
            stack += [(child, level + 1, resource) for child in node]
    if (levels := sum(deepest.values())) > MAX_REFERENCE_LEVELS:
        raise SchemaError(f"$refs {levels} levels deep in all; the limit is {MAX_REFERENCE_LEVELS}")
