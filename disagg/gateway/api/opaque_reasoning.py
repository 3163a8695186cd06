"""Reasoning in the opaque fields that clients send back: `encrypted_content` and `signature`.

It is encoded, not encrypted. Clients store it with their conversations, so the format is fixed."""

import base64

_PREFIX = "disagg.v1:"


def encode(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode(opaque: str) -> str:
    """The reasoning, or "" if another service made the field."""
    try:
        encoded = opaque.removeprefix(_PREFIX) if opaque.startswith(_PREFIX) else ""
        return base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        return ""
