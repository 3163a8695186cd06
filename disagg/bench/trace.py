"""Reads serving traces, which give each request's time, lengths and the ids of its prompt's blocks.

Mooncake's have a JSON line a request. kv-cache-tester's have a JSON file a conversation.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Discriminator, Field, Tag, ValidationError

from disagg.common.errors import DisaggError

MOONCAKE_BLOCK_SIZE = 512

_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Ids = list[Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]]


class Turn(NamedTuple):
    pause: float  # seconds after the conversation's last reply
    blocks: np.ndarray  # uint64 [blocks]: equal for equal content. The last may be partial.
    input_tokens: int
    output_tokens: int


@dataclass
class Conversation:
    """One among another's `steps` is a sub-agent's, which runs beside its parent."""

    pause: float | None  # seconds after the trace's start or the parent's last reply, if known
    block_size: int
    steps: "list[Turn | Conversation]"

    def turns(self) -> Iterator[Turn]:
        for step in self.steps:
            yield from [step] if isinstance(step, Turn) else step.turns()


class _Line(BaseModel):
    timestamp: _Seconds  # in milliseconds
    input_length: int = Field(gt=0)
    output_length: int = Field(ge=0)
    hash_ids: _Ids


class _Request(BaseModel):
    t: _Seconds
    input_length: int = Field(alias="in", ge=0)
    output_length: int = Field(alias="out", ge=0)
    hash_ids: _Ids
    api_time: _Seconds | None = None
    think_time: float | None = Field(None, allow_inf_nan=False)


def _kind(entry: object) -> str:
    return "subagent" if isinstance(entry, dict) and "requests" in entry else "request"


class _Agent(BaseModel):
    t: _Seconds = 0
    requests: "list[_Entry]"


_Entry = Annotated[
    Annotated[_Request, Tag("request")] | Annotated[_Agent, Tag("subagent")], Discriminator(_kind)
]


class _File(_Agent):
    block_size: int = Field(gt=0, le=1 << 20)
    hash_id_scope: Literal["local", "global"] = "local"


def read_trace(path: Path, most: int | None = None) -> list[Conversation]:
    """The first conversations of a file, or of a folder's .json files in order of name."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    every = (found for number, file in enumerate(files, 1) for found in _read_file(file, number))
    conversations = list(islice(every, most))
    if not any(next(conversation.turns(), None) for conversation in conversations):
        raise DisaggError(f"--trace {path} has no requests")
    return conversations


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a well-spread hash of each uint64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _read_file(file: Path, number: int) -> Iterator[Conversation]:
    where = str(file)
    try:
        with file.open(encoding="utf-8-sig") as lines:
            if file.suffix != ".jsonl":
                parsed = _File.model_validate(json.load(lines))
                scope = number if parsed.hash_id_scope == "local" else 0
                yield _conversation(parsed, None, parsed.block_size, scope, count(number << 32))
                return
            first = None
            for row, text in enumerate(lines, 1):
                where = f"{file}, line {row}"
                if text.strip():
                    line = _Line.model_validate(json.loads(text))
                    first = line.timestamp if first is None else first
                    turn = _turn(line, 0, MOONCAKE_BLOCK_SIZE, 0, row)
                    yield Conversation((line.timestamp - first) / 1e3, MOONCAKE_BLOCK_SIZE, [turn])
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "the top level"
        raise DisaggError(f"{where}: {field}: {fault['msg']}") from None
    except json.JSONDecodeError as error:
        hint = "; a file with a request a line must end in .jsonl" * (error.msg == "Extra data")
        raise DisaggError(f"{where} is not JSON: {error}{hint}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise DisaggError(f"{where}: {getattr(error, 'strerror', None) or error}") from None


def _conversation(
    agent: _Agent, pause: float | None, block_size: int, scope: int, numbers: Iterator[int]
) -> Conversation:
    steps, replied_at = list[Turn | Conversation](), 0.0
    for entry in agent.requests:
        gap = max(entry.t - replied_at, 0)
        if isinstance(entry, _Agent):
            steps.append(_conversation(entry, gap, block_size, scope, numbers))
        elif entry.input_length:
            gap = gap if entry.think_time is None else max(entry.think_time, 0)
            steps.append(_turn(entry, gap, block_size, scope, next(numbers)))
            replied_at = entry.t + (entry.api_time or 0)
    return Conversation(pause, block_size, steps)


def _turn(request: _Line | _Request, pause: float, size: int, scope: int, number: int) -> Turn:
    """A partial block that has no id is unlike any other, by the request's `number`."""
    ids, (whole, rest) = request.hash_ids, divmod(request.input_length, size)
    if len(ids) not in (whole, whole + bool(rest)):
        raise ValueError(
            f"a request of {request.input_length} tokens has {len(ids)} hash_ids, "
            f"but blocks have {size} tokens"
        )
    keys = ids[:whole] + [hash((*ids[whole:], rest) if ids[whole:] else (number,))] * bool(rest)
    blocks = mix(np.array([key % (1 << 64) for key in keys], np.uint64)) + np.uint64(scope)
    return Turn(pause, mix(blocks), request.input_length, request.output_length)
