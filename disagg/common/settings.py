"""The settings of `disagg serve` and `disagg gateway`, from flags and from a YAML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from disagg.common.errors import ConfigError
from disagg.common.settings_file import read_settings

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)

PAGE_SIZES = 16, 32, 64, 128
CHOICES: dict[str, tuple[str | int | None, ...]] = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "quantization": (None, "fp8"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_ds_mla"),
    "kv_scale_format": ("auto", "pow2_fp32", "arbitrary_fp32"),
    "kernels": ("auto", "reference", "triton", "aiter"),
    "kv_transport": ("auto", "grpc"),
    "page_size": PAGE_SIZES,
    "speculative_tokens": tuple(range(9)),
    "log_format": ("auto", "text", "json"),
}
_MAY_BE_ZERO = (
    "prefill", "grpc_port", "http_port", "max_queue", "drain_seconds", "state_checkpoints",
    "controller_port", "speculative_tokens",
)  # fmt: skip
_KINDS = {int: "a whole number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class _Checked:
    def __post_init__(self) -> None:
        for setting in fields(self):
            _check(setting.name, getattr(self, setting.name), setting.type)


@dataclass(frozen=True)
class EngineConfig(_Checked):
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
    quantization: str | None = field(default=None, kw_only=True)
    no_prefix_cache: bool = field(default=False, kw_only=True)
    state_checkpoints: int | None = field(default=None, kw_only=True)
    local_prefill_below: int | str = field(default="auto", kw_only=True)
    kv_transport: str = field(default="auto", kw_only=True)
    speculative_tokens: int = field(default=0, kw_only=True)
    host_cache_gib: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class GatewayConfig(_Checked):
    host: str = "127.0.0.1"
    grpc_port: int = 50051
    http_port: int = 8000
    grpc_socket: str | None = None
    http_socket: str | None = None
    max_queue: int = 1024
    drain_seconds: int = 30
    worker_wait_seconds: int = 60
    log_format: str = "auto"
    no_request_log: bool = False

    api_key: tuple[str, ...] = field(default=(), repr=False)
    api_key_file: str | None = None
    allow_unauthenticated: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    cluster_secret_file: str | None = None
    cluster_tls_cert: str | None = None
    cluster_tls_key: str | None = None
    cluster_tls_ca: str | None = None


@dataclass(frozen=True, kw_only=True)
class SidecarConfig(GatewayConfig):
    controller: str

    def __post_init__(self) -> None:
        super().__post_init__()
        host, _, port = self.controller.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= 65535:
            raise ConfigError(f"--controller must be HOST:PORT, not {self.controller!r}")

    @classmethod
    def load(cls, file: Path | None, flags: Mapping[str, Any]) -> "SidecarConfig":
        values = _in_file(cls, file) | _given(flags)
        if "controller" not in values:
            raise ConfigError("give --controller HOST:PORT, which `disagg status` shows")
        return cls(**values)


@dataclass(frozen=True)
class ServeConfig(GatewayConfig, EngineConfig):
    prefill: int = 1
    decode: int = 1
    ray_address: str | None = None
    pools: bool = False
    controller_port: int = 0
    watch_config: bool = False
    served_model_name: str | None = None
    chat_template: str | None = None

    max_prefill: int | None = None
    max_decode: int | None = None
    autoscale_seconds: int = 10
    step_timeout_seconds: int = 300

    tensor_parallel: int = 1
    prefill_tensor_parallel: int | None = None
    decode_tensor_parallel: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pools and not self.ray_address:
            raise ConfigError("--pools needs --ray-address: a private Ray has one node")
        for role in ROLES:
            if (most := self.most_workers(role)) and most < self.workers(role):
                raise ConfigError(f"--max-{role} {most} is below --{role} {self.workers(role)}")

    def workers(self, role: Role) -> int:
        return self.prefill if role == "prefill" else self.decode

    def ranks(self, role: Role) -> int:
        own = self.prefill_tensor_parallel if role == "prefill" else self.decode_tensor_parallel
        return own or self.tensor_parallel

    def most_workers(self, role: Role) -> int | None:
        """None unless the role is autoscaled."""
        return self.max_prefill if role == "prefill" else self.max_decode

    @classmethod
    def load(cls, file: Path | None, flags: Mapping[str, Any]) -> "ServeConfig":
        """The file's keys, overridden by the flags that are not None."""
        values, given = _in_file(cls, file), _given(flags)
        kernel = parse_kernels(values.get("kernel")) | parse_kernels(given.get("kernel"))
        values |= given | {"kernel": kernel}
        if isinstance(below := values.get("local_prefill_below"), str) and below.isdecimal():
            values["local_prefill_below"] = int(below)
        if "model" not in values:
            raise ConfigError("name a model: disagg serve MODEL")
        if values.get("watch_config") and not file:
            raise ConfigError("--watch-config needs --config")
        return cls(**values)


def _in_file(config: type[_Checked], file: Path | None) -> dict[str, Any]:
    return read_settings(file, {s.name: s.type for s in fields(config)}) if file else {}


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _check(name: str, value: Any, declared: Any) -> None:
    flag = "--" + name.replace("_", "-")
    if name == "kernel":
        return  # the worker knows the operations and their backends
    if name == "api_key":  # its value stays out of messages
        if not isinstance(value, tuple | list) or not all(isinstance(key, str) for key in value):
            raise ConfigError(f"{flag} must be a key or a list of keys")
        return
    if name == "local_prefill_below":
        if value != "auto" and not (type(value) is int and value >= 0):
            raise ConfigError(f"{flag} must be auto or a number of tokens, not {value!r}")
        return
    allowed = get_args(declared) or (declared,)
    if type(value) not in allowed:
        raise ConfigError(f"{flag} must be {_KINDS[allowed[0]]}, not {value!r}")
    if name in CHOICES and value not in CHOICES[name]:
        choices = ", ".join(str(choice) for choice in CHOICES[name] if choice is not None)
        raise ConfigError(f"{flag} must be one of {choices}, not {value!r}")
    least = 0 if name in _MAY_BE_ZERO else 1
    if type(value) is int and value < least:
        raise ConfigError(f"{flag} must be at least {least}, not {value}")
    if name.endswith("_port") and value > 65535:
        raise ConfigError(f"{flag} must be at most 65535, not {value}")


def parse_kernels(value: Any) -> dict[str, str]:
    """A mapping, or one or more OP=BACKEND."""
    if isinstance(value, dict):
        return {str(op): str(backend) for op, backend in value.items()}
    items = value if isinstance(value, list | tuple) else [value] if value else []
    for item in items:
        if "=" not in str(item):
            raise ConfigError(f"--kernel takes OP=BACKEND, not {item!r}")
    return dict(str(item).split("=", 1) for item in items)
