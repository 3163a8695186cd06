"""Reads a JSON object field by field. An error names the field by its path."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from disagg.gateway.api.errors import ApiError

T = TypeVar("T")
UINT32 = (1 << 32) - 1
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list"}


class Fields:
    """A null is as good as a missing field."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} must be a JSON object", path or None)
        self._unread = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def any(self, name: str) -> Any:
        return self._unread.pop(name, None)

    def get(self, name: str, kind: type[T]) -> T | None:
        if (value := self.any(name)) is not None and type(value) is not kind:
            raise self.error(name, f"must be {_KINDS.get(kind, 'a JSON object')}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.error(name, "is required")
        return value

    def whole(self, name: str, least: int, most: int = UINT32) -> int | None:
        if type(value := self._unread.get(name)) is float and value.is_integer():
            self._unread[name] = int(value)
        if (value := self.get(name, int)) is not None and not least <= value <= most:
            raise self.error(name, f"must be from {least} to {most}")
        return value

    def number(self, name: str) -> float | None:
        value = self.any(name)
        if value is not None and (type(value) not in (int, float) or abs(value) > 1e38):
            raise self.error(name, "must be a number")
        return value

    def object(self, name: str) -> "Fields":
        return Fields(self.need(name, dict), self._prefix + name)

    def objects(self, name: str) -> list["Fields"]:
        return self.each(name, self.get(name, list) or [])

    def each(self, name: str, items: list[Any]) -> list["Fields"]:
        return [Fields(item, f"{self._prefix}{name}[{n}]") for n, item in enumerate(items)]

    def refuse_the_rest(self, harmless: Collection[str], neutral: Mapping[str, Any]) -> None:
        """`neutral` has options that we lack, each with the value at which it does nothing."""
        for name, value in self._unread.items():
            if name not in harmless and not (name in neutral and value == neutral[name]):
                raise self.error(name[:80], "is not supported", "unsupported_parameter")

    def error(self, name: str, complaint: str, code: str | None = None) -> ApiError:
        return ApiError(f"{self._prefix}{name} {complaint}", self._prefix + name, code=code)
