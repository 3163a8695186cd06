"""Per-argument views of a tool's JSON Schema, for formats that write strings unquoted."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

from disagg.gateway.chat.grammars.schemas import Schema, SchemaError, check_shape

TYPES = "string", "number", "boolean", "null", "object", "array"
_DEFINITIONS = "$defs", "definitions"
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$comment",
    "$schema",
    "$id",
}
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_MOST_KINDS = 64
_MOST_SUBSCHEMAS = 256
_OF_DATA = "const", "default", "enum", "examples"
_OF_NAMED_SCHEMAS = "properties", "patternProperties", "dependentSchemas", *_DEFINITIONS


class Kind(NamedTuple):
    """One of the JSON types that an argument may have, with its schema."""

    type: str  # of TYPES
    schema: Schema

    @property
    def is_any_string(self) -> bool:
        return self.schema == {"type": "string"}

    @property
    def choices(self) -> list[str]:
        """The values of a plain string enum; empty for any other schema."""
        listed = self.schema.get("enum")
        if self.type != "string" or set(self.schema) != {"type", "enum"}:
            return []
        return [x for x in listed if isinstance(x, str)] if isinstance(listed, list) else []


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
    return names.get(type(value), "number")


def without_nulls(schema: Any) -> Any:
    """A schema without the keywords that are null, which many clients write for absent ones."""
    if isinstance(schema, list):
        return list(map(without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    kept: Schema = {}
    for key, value in schema.items():
        if key in _OF_NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: {} if x is None else without_nulls(x) for name, x in value.items()}
        elif value is not None or key == "const":
            kept[key] = value if key in _OF_DATA else without_nulls(value)
    return kept


def arguments_schema(declared: Schema) -> Schema:
    """The schema of a tool's arguments. By default, only listed arguments are allowed."""
    check_shape(declared)
    if declared.get("type", "object") != "object":
        raise SchemaError("parameters must have the type object")
    listed, required = declared.get("properties", {}), declared.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        raise SchemaError("properties must be an object, and required a list")
    closed = set(declared) <= _OF_ARGUMENTS | _ANNOTATIONS and set(map(str, required)) <= set(
        listed
    )
    return {"type": "object"} | ({"additionalProperties": False} if closed else {}) | declared


def parameters_of(tool: Schema, strict: bool) -> Iterator[tuple[str, bool]]:
    """Yields each parameter's name and whether it is required."""
    others = set(tool) - _OF_ARGUMENTS - _ANNOTATIONS
    if others and (strict or "properties" not in tool):
        raise SchemaError(f"this model's calls cannot enforce {min(others)} at the top level")
    required = tool.get("required", [])
    for name in dict.fromkeys([*tool.get("properties", {}), *map(str, required)]):
        yield name, name in required


def kinds_of(tool: Schema, name: str) -> list[Kind]:
    declared = tool.get("properties")
    others = tool.get("additionalProperties", True)
    pending = [declared.get(name, others) if isinstance(declared, dict) else others]
    kinds: list[Kind] = []
    for _ in range(_MOST_KINDS):  # references may be cyclic
        if not pending:
            break
        schema = _bare(pending.pop(0))
        if schema is None:
            continue
        if set(schema) == {"$ref"} and (target := _defined(tool, schema["$ref"])) is not None:
            pending.append(target)
        elif set(schema) == {"anyOf"} and isinstance(schema["anyOf"], list):
            pending += schema["anyOf"]
        else:
            kinds += _by_type(schema)
    return kinds + [kind for schema in map(_bare, pending) if schema for kind in _by_type(schema)]


def types_of(tool: Schema, name: str) -> set[str]:
    """The JSON types that an argument may have, however its schema is composed."""
    budget = repeat(True, _MOST_SUBSCHEMAS)  # references may be cyclic

    def allowed(schema: Any, of_argument: bool) -> set[str]:
        types = set(TYPES)
        if not (next(budget, False) and (schema := _bare(schema))):
            return types
        if not of_argument:
            types = {kind.type for kind in _by_type(schema)}
        elif isinstance(declared := schema.get("properties", {}), dict):
            types = allowed(declared.get(name, schema.get("additionalProperties")), False)
        if "$ref" in schema:
            types &= allowed(_defined(tool, schema["$ref"]), of_argument)
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(listed := schema.get(keyword), list) and listed:
                each = [allowed(other, of_argument) for other in listed]
                types &= set.intersection(*each) if keyword == "allOf" else set.union(*each)
        return types

    return allowed(tool, True)


def self_contained(tool: Schema, schema: Schema) -> Schema:
    """Makes an argument's schema self-contained, by embedding what its $refs point to."""
    if "$ref" not in str(schema):
        return schema
    whole = {key: value for key, value in tool.items() if key not in _ANNOTATIONS}
    return {"$defs": {"tool": _repointed(whole)}, "allOf": [_repointed(schema)]}


def _repointed(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_repointed, node))
    if not isinstance(node, dict):
        return node
    moved = {key: _repointed(value) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = "#/$defs/tool" + target[1:]
    return moved


def _bare(schema: Any) -> Schema | None:
    """A schema without its annotations, or None for the schema `false`."""
    if not isinstance(schema, dict):
        return {} if schema else None
    bare = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    if "const" in bare and "enum" not in bare:
        bare["enum"] = [bare.pop("const")]
    return bare


def _defined(tool: Schema, reference: Any) -> Any:
    for place in _DEFINITIONS:
        defined, name = tool.get(place), str(reference).removeprefix(f"#/{place}/")
        if isinstance(defined, dict) and name in defined:
            return defined[name]
    return None


def _by_type(schema: Schema) -> list[Kind]:
    listed = schema.get("enum")
    implied = list(dict.fromkeys(map(type_of, listed))) if isinstance(listed, list) else TYPES
    given = schema.get("type", implied)
    names = map(str, given if isinstance(given, list | tuple) else [given])
    return [Kind("number" if n == "integer" else n, schema | {"type": n}) for n in names]
