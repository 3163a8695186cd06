"""The settings of `disagg serve`, from flags and from a YAML file."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from disagg.errors import ConfigError

Role = Literal["prefill", "decode"]

CHOICES: dict[str, tuple[str | int, ...]] = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "float32", "bfloat16"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_ds_mla"),
    "kv_scale_format": ("auto", "pow2_fp32", "arbitrary_fp32"),
    "kernels": ("auto", "reference", "triton"),
    "page_size": (16, 32, 64, 128),
}
_MAY_BE_ZERO = ("prefill", "grpc_port", "http_port", "max_queue")


@dataclass(frozen=True)
class EngineConfig:
    """What one worker needs. None leaves a size to the worker, which knows its memory."""

    model: str
    device: str = "auto"
    dtype: str = "auto"
    kernels: str = "auto"
    kernel: dict[str, str] = field(default_factory=dict)
    page_size: int = 64
    chunk_size: int | None = None
    cache_tokens: int | None = None
    max_seqs: int | None = None
    max_model_len: int | None = None
    max_queue: int = 1024
    kv_cache_dtype: str = "auto"
    kv_scale_format: str = "auto"

    def __post_init__(self) -> None:
        for setting in fields(self):
            _check(setting.name, getattr(self, setting.name), setting.type)


@dataclass(frozen=True)
class ServeConfig(EngineConfig):
    prefill: int = 1
    decode: int = 1
    host: str = "127.0.0.1"
    grpc_port: int = 50051
    http_port: int = 8000
    ray_address: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None

    @classmethod
    def load(cls, file: Path | None, flags: Mapping[str, Any]) -> "ServeConfig":
        """The file's keys, overridden by the flags that are not None."""
        values = _read_file(file) if file else {}
        given = {name: value for name, value in flags.items() if value is not None}
        kernel = parse_kernels(values.get("kernel")) | parse_kernels(given.get("kernel"))
        values |= given | {"kernel": kernel}
        if "model" not in values:
            raise ConfigError("name a model: disagg serve MODEL")
        return cls(**values)


def _check(name: str, value: Any, declared: Any) -> None:
    flag = "--" + name.replace("_", "-")
    if name == "kernel":
        return  # the worker knows the operations and their backends
    if type(value) not in (get_args(declared) or (declared,)):
        kind = "a whole number" if isinstance(0, declared) else "text"
        raise ConfigError(f"{flag} must be {kind}, not {value!r}")
    if name in CHOICES and value not in CHOICES[name]:
        choices = ", ".join(map(str, CHOICES[name]))
        raise ConfigError(f"{flag} must be one of {choices}, not {value!r}")
    least = 0 if name in _MAY_BE_ZERO else 1
    if isinstance(value, int) and value < least:
        raise ConfigError(f"{flag} must be at least {least}, not {value}")
    if name.endswith("_port") and value > 65535:
        raise ConfigError(f"{flag} must be at most 65535, not {value}")


def _read_file(file: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict | None):
        raise ConfigError(f"{file} must hold `key: value` lines")
    known = {setting.name: setting.type for setting in fields(ServeConfig)}
    values: dict[str, Any] = {}
    for key, value in (document or {}).items():
        name = str(key).replace("-", "_")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ConfigError(f"{file}: unknown key {key!r}; did you mean {nearest!r}?")
        if isinstance(value, str) and value.isdecimal() and known[name] in (int, int | None):
            value = int(value)
        if value is not None:
            values[name] = value
    return values


def parse_kernels(value: Any) -> dict[str, str]:
    """A mapping, or one or more OP=BACKEND."""
    if isinstance(value, dict):
        return {str(op): str(backend) for op, backend in value.items()}
    items = value if isinstance(value, list | tuple) else [value] if value else []
    for item in items:
        if "=" not in str(item):
            raise ConfigError(f"--kernel takes OP=BACKEND, not {item!r}")
    return dict(str(item).split("=", 1) for item in items)
