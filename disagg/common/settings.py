"""The settings of `disagg serve`, `disagg gateway` and `disagg verify`.

A field here is the only declaration of its setting: the flag, its help, the YAML key and the
validation follow from it. `make settings` then updates docs/settings.md and the Helm chart.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, replace
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, TypeAdapter
from pydantic.dataclasses import dataclass

from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.settings_base import Group, JsonObject, Settings, setting
from disagg.common.settings_sources import Given
from disagg.common.spellings import Note, silent

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)
PageSize = Literal[16, 32, 64, 128]
PAGE_SIZES: tuple[int, ...] = get_args(PageSize)
# vLLM's names.
ToolCallParser = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "deepseek_v32", "glm45", "glm47", "hermes", "kimi_k2",
    "kimi_k3", "llama3_json", "qwen3_coder", "qwen3_xml",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "kimi_k3", "qwen3"
]
# What may differ between the roles: none of it is in a worker's fingerprint.
ROLE_SETTINGS = (
    "cache_tokens", "chunk_size", "enforce_eager", "gpu_memory_utilization", "kernel", "kernels",
    "max_queue", "max_seqs", "prefix_cache_dir", "prefix_cache_disk_gib", "prefix_cache_host_gib",
    "state_checkpoints",
)  # fmt: skip
API_KEY_VARIABLE = "DISAGG_API_KEY"  # unlike a flag, the environment is hidden from other users


def parse_kernels(value: Any) -> dict[str, str]:
    """Backends by operation, from a mapping or from one or more OP=BACKEND."""
    if isinstance(value, dict):
        return {str(op): str(backend) for op, backend in value.items()}
    items = value if isinstance(value, list | tuple) else [value] if value else []
    for item in items:
        if "=" not in str(item):
            raise ConfigError(f"--kernel takes OP=BACKEND, not {item!r}")
    return dict(str(item).split("=", 1) for item in items)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _absolute_if_folder(name: Any) -> Any:
    """Workers may have another working directory."""
    folder = Path(str(name)).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name


def _with_suffix(value: Any) -> Any:
    """As in vLLM, 128k is 128,000 and 128K is 131,072."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value).strip())):
        return value
    return Decimal(found[1]) * dict(k=10**3, m=10**6, K=2**10, M=2**20)[found[2]]


def _expand_json_lists(items: tuple[str, ...]) -> tuple[str, ...]:
    """vLLM takes such a list as JSON."""
    lists = (_JSON_LIST.validate_json(item) if item.startswith("[") else [item] for item in items)
    return tuple(chain.from_iterable(lists))


_JSON_LIST = TypeAdapter(list[str])
Count = Annotated[int, Field(ge=1)]
# Tokens, or None for a size that is worked out.
Tokens = Annotated[
    Count | None, BeforeValidator(lambda v: None if v in ("auto", "-1", -1) else _with_suffix(v))
]
Folder = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
Port = Annotated[int, Field(ge=0, le=65535)]
Strings = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str) else v, str | list[str]),
]
StringsOrJson = Annotated[Strings, AfterValidator(_expand_json_lists)]
# Flags and YAML values arrive as text, which pydantic does not convert for a Literal of numbers.
_AS_NUMBER = BeforeValidator(lambda v: int(v) if str(v).strip().isdecimal() else v)


@dataclass(frozen=True, kw_only=True)
class _SharedConfig(Settings):
    max_queue: NonNegativeInt = setting(
        1024, Group.SCHEDULING, "Requests that may wait on one worker, or for a worker to be ready."
    )


# fmt: off
@dataclass(frozen=True)
class EngineConfig(_SharedConfig):
    """Settings of one worker's engine. A size of None is worked out from the worker's memory."""

    model: str = setting(MISSING, Group.MODEL, "A Hugging Face name or a folder.", verify=True)
    revision: str | None = setting(
        None, Group.MODEL, "The branch, tag or commit of a Hugging Face name.",
        shown_default="main, as cached if it is", verify=True)
    download_dir: Annotated[str, AfterValidator(_absolute)] | None = setting(
        None, Group.MODEL, "The folder that downloads are cached in, on every node.",
        shown_default="the Hugging Face cache", metavar="PATH", verify=True)
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", Group.MODEL, "Where the model runs; cuda includes ROCm.", verify=True)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", Group.MODEL, "The dtype of weights and activations.", verify=True,
        shown_default="bfloat16 on a GPU; float32 on a CPU or for a float32 checkpoint")
    quantization: Literal["fp8"] | None = setting(
        None, Group.MODEL, "Quantize a 16-bit checkpoint while loading it.",
        shown_default="the checkpoint's", verify=True)
    hf_overrides: JsonObject = setting(
        {}, Group.MODEL, "Keys that replace those of config.json.", verify=True)
    tokenizer: Annotated[str, BeforeValidator(_absolute_if_folder)] | None = setting(
        None, Group.MODEL, "A Hugging Face name or a folder with another tokenizer and chat "
        "template.", shown_default="the model's")
    tokenizer_revision: str | None = setting(
        None, Group.MODEL, "The branch, tag or commit of --tokenizer.", shown_default="main")

    kernels: Literal["auto", "reference", "triton", "aiter"] = setting(
        "auto", Group.KERNELS, "The backend of all operations.", verify=True)
    kernel: Annotated[dict[str, str], BeforeValidator(parse_kernels)] = setting(
        {}, Group.KERNELS, "The backend of one operation.", metavar="OP=BACKEND", verify=True)
    enforce_eager: bool = setting(False, Group.KERNELS, "Use no CUDA graphs.", verify=True)

    page_size: Annotated[PageSize, _AS_NUMBER] = setting(
        64, Group.KV_CACHE, "Tokens in a KV cache page (block).", verify=True)
    cache_tokens: Tokens = setting(
        None, Group.KV_CACHE, "The size of each worker's KV cache, in tokens.",
        shown_default="what is left of the GPU's memory, or of 1.5 GiB on a CPU", verify=True)
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = setting(
        0.92, Group.KV_CACHE, "The share of each GPU's memory to use; ranks on one GPU divide it.",
        metavar="SHARE", expected="above 0 and at most 1", verify=True)
    kv_cache_dtype: Literal["auto", "fp8", "fp8_ds_mla"] = setting(
        "auto", Group.KV_CACHE, "The KV cache's format; auto follows --dtype.", verify=True)
    kv_scale_format: Literal["auto", "pow2_fp32", "arbitrary_fp32"] = setting(
        "auto", Group.KV_CACHE, "The scales of a packed fp8 MLA cache.",
        shown_default="arbitrary_fp32 for GLM models, else pow2_fp32", verify=True)
    host_cache_gib: Count | None = setting(
        None, Group.KV_CACHE, "Offload sparse MLA's latents to this much host memory on each "
        "decode rank.", verify=True)
    no_prefix_cache: bool = setting(False, Group.KV_CACHE, "Turn prefix caching off.")
    state_checkpoints: NonNegativeInt | None = setting(
        None, Group.KV_CACHE, "Snapshots of recurrent state that each worker keeps for prefix "
        "caching.", shown_default="20% of the cache memory, up to 4096")
    prefix_cache_host_gib: Annotated[float, Field(ge=0, le=1 << 20)] | None = setting(
        None, Group.KV_CACHE, "Host memory on each rank for prefixes that leave the device, and "
        "for preempted requests; 0 turns it off.", metavar="GIB", expected="a number, 0 or more",
        shown_default="the ranks of a node share a third of its free memory")
    prefix_cache_dir: Folder | None = setting(
        None, Group.KV_CACHE, "A folder on each node's disk for cached prefixes, which then "
        "survive a restart.", metavar="PATH")
    prefix_cache_disk_gib: Annotated[float, Field(gt=0, le=1 << 20)] = setting(
        64.0, Group.KV_CACHE, "The most that each rank keeps in --prefix-cache-dir.",
        metavar="GIB", expected="a number above 0")
    kv_transport: Literal["auto", "grpc", "nixl"] = setting(
        "auto", Group.KV_CACHE, "The KV transfer's transport; auto uses shared memory or CUDA IPC "
        "on one host, NIXL between hosts that have RDMA and no mutual TLS, and gRPC otherwise.")

    chunk_size: Tokens = setting(
        None, Group.SCHEDULING, "Chunked prefill: the most prompt tokens in one step.",
        shown_default="8192 on a GPU, 512 on a CPU", verify=True)
    max_seqs: Count | None = setting(
        None, Group.SCHEDULING, "Requests running at once on one worker.",
        shown_default="up to 256, with their state in 30% of the cache memory")
    max_model_len: Tokens = setting(
        None, Group.SCHEDULING, "The most tokens in a prompt and its completion.",
        shown_default="the model's, capped by the KV cache")
    local_prefill_below: NonNegativeInt | Literal["auto"] = setting(
        "auto", Group.SCHEDULING, "A decode worker prefills a prompt itself if it lacks fewer of "
        "its tokens; auto weighs what each side has cached.", expected="auto or a number of tokens")
    speculative_tokens: Annotated[int, Field(ge=0, le=8)] | Literal["auto"] = setting(
        0, Group.SCHEDULING, "Speculative decoding: draft tokens a step, up to 8, from the "
        "checkpoint's MTP layer or else from n-grams; auto picks the number for each step.",
        verify=True, expected="at most 8, or auto")


@dataclass(frozen=True, kw_only=True)
class GatewayConfig(_SharedConfig):
    """Settings of a gateway, whether in `disagg serve` or as a sidecar."""

    host: str = setting("127.0.0.1", Group.LISTENERS, "The address to listen on.")
    grpc_port: Port = setting(50051, Group.LISTENERS, "The gRPC port; 0 picks a free one.")
    http_port: Port = setting(8000, Group.LISTENERS, "The HTTP port; 0 picks a free one.")
    grpc_socket: str | None = setting(
        None, Group.LISTENERS, "A Unix socket in place of the gRPC port.", metavar="PATH")
    http_socket: str | None = setting(
        None, Group.LISTENERS, "A Unix socket in place of the HTTP port.", metavar="PATH")

    max_request_mib: Annotated[int, Field(ge=1, le=1024)] = setting(
        16, Group.LISTENERS, "The largest HTTP body or gRPC message.")
    request_memory_mib: Count | None = setting(
        None, Group.LISTENERS, "The gateway's memory for all requests together; past it, they get "
        "429.", shown_default="an eighth of its host's or container's free memory, and at least "
        "8 times --max-request-mib")

    seed: NonNegativeInt | None = setting(
        None, Group.MODEL, "Seeds the sampling of requests that have no seed, in their order of "
        "arrival.", shown_default="a random one")
    trust_remote_code: bool = setting(
        False, Group.MODEL, "Run the checkpoint's prompt encoder, which Kimi-K3 and Kimi-K2.5 "
        "need. No other code of it is run.")

    drain_seconds: NonNegativeInt = setting(
        30, Group.FAILOVER, "Time for running requests to finish when a worker or gateway stops.")
    worker_wait_seconds: Count = setting(
        60, Group.FAILOVER, "How long a request waits while no decode worker is ready.")

    log_format: Literal["auto", "text", "json"] = setting(
        "auto", Group.LOGGING, "The log's format; auto is text on a terminal and JSON otherwise.")
    no_request_log: bool = setting(False, Group.LOGGING, "Leave out each request's log lines.")

    api_key: Strings = setting(
        (), Group.SECURITY, "An API key that clients must send.", metavar="KEY",
        envvar=API_KEY_VARIABLE, expected="a key or a list of keys", secret=True)
    api_key_file: str | None = setting(
        None, Group.SECURITY, "API keys, one a line, in UTF-8.", metavar="FILE")
    allow_unauthenticated: bool = setting(
        False, Group.SECURITY, "Allow a --host beyond loopback with no API key.")
    allowed_origins: StringsOrJson = setting(
        (), Group.SECURITY, "A web origin whose pages may call the HTTP API (CORS), or * for all; "
        "or a JSON list of them.", metavar="ORIGIN", expected="an origin or a list of origins")
    allowed_hosts: StringsOrJson = setting(
        (), Group.SECURITY, "A name that the Host header may have; * is a wildcard.",
        metavar="NAME", expected="a name or a list of names",
        shown_default="this host's own on loopback with no API key, and otherwise any")
    tls_cert: str | None = setting(
        None, Group.SECURITY, "A PEM certificate chain, for TLS on both ports.", metavar="FILE")
    tls_key: str | None = setting(None, Group.SECURITY, "The key of --tls-cert.", metavar="FILE")
    cluster_secret_file: str | None = setting(
        None, Group.SECURITY, "The secret of internal calls: at least 16 characters.",
        shown_default="a random one, which your other commands on this host find", metavar="FILE")
    cluster_tls_cert: str | None = setting(
        None, Group.SECURITY, "A PEM certificate for the name disagg, for mutual TLS on internal "
        "calls.", metavar="FILE")
    cluster_tls_key: str | None = setting(
        None, Group.SECURITY, "The key of --cluster-tls-cert.", metavar="FILE")
    cluster_tls_ca: str | None = setting(
        None, Group.SECURITY, "The authority that signed --cluster-tls-cert.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class SidecarConfig(GatewayConfig):
    """Settings of `disagg gateway`."""

    controller: str = setting(
        MISSING, Group.FLEET, "The controller's address, which `disagg status` shows.",
        metavar="HOST:PORT")

    def __post_init__(self) -> None:
        host, _, port = self.controller.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= 65535:
            raise ConfigError(f"--controller must be HOST:PORT, not {self.controller!r}")

    @classmethod
    def load(cls, file: Path | None, flags: Mapping[str, Any]) -> "SidecarConfig":
        """The YAML file's values, overridden by the flags that were given."""
        given = Given(cls.__dataclass_fields__, file, flags)
        if "controller" not in given.values:
            raise ConfigError("give --controller HOST:PORT, which `disagg status` shows")
        return given.build(cls)


@dataclass(frozen=True, kw_only=True)
class ServeConfig(GatewayConfig, EngineConfig):
    """Settings of `disagg serve`: those of the gateway, the engines and the fleet."""

    served_model_name: Strings = setting(
        (), Group.MODEL, "A name of the model in the APIs; replies carry the first.",
        shown_default="MODEL", metavar="NAME", expected="a name or a list of names")
    chat_template: str | None = setting(
        None, Group.MODEL, "A Jinja chat template.", shown_default="the model's", metavar="FILE")
    default_chat_template_kwargs: JsonObject = setting(
        {}, Group.MODEL, "Chat template variables, unless a request sets them.")
    tool_call_parser: ToolCallParser = setting(
        "auto", Group.MODEL, "The format of tool calls; auto finds it from the chat template.")
    reasoning_parser: ReasoningParser = setting(
        "auto", Group.MODEL, "Says that the model reasons, even if its chat template does not.")
    generation_config: str = setting(
        "auto", Group.MODEL, "The source of sampling defaults: auto for the checkpoint, vllm for "
        "neutral values, or a folder with a generation_config.json.")
    override_generation_config: JsonObject = setting(
        {}, Group.MODEL, "Sampling defaults, and max_new_tokens to cap every reply.")

    prefill: NonNegativeInt | None = setting(
        None, Group.FLEET, "Prefill workers; with 0, the decode workers also prefill.",
        shown_default="1, or 0 if the GPUs hold only one worker of several ranks")
    decode: Count = setting(1, Group.FLEET, "Decode workers.")
    max_prefill: Count | None = setting(None, Group.FLEET, "Autoscale from --prefill up to this.")
    max_decode: Count | None = setting(None, Group.FLEET, "Autoscale from --decode up to this.")
    prefill_settings: JsonObject = setting(
        {}, Group.FLEET, "Overrides for prefill workers, of " + ", ".join(ROLE_SETTINGS) + ".")
    decode_settings: JsonObject = setting({}, Group.FLEET, "The same for decode workers.")
    autoscale_seconds: Count = setting(
        10, Group.FLEET, "Load is averaged over this to scale up, and 6 times it to scale down.")
    watch_config: bool = setting(
        False, Group.FLEET, "Resize when prefill or decode changes in the --config file.")
    ray_address: str | None = setting(
        None, Group.FLEET, "Join this Ray cluster, whose nodes have disagg installed.",
        shown_default="start a private one", metavar="ADDRESS", verify=True)
    pools: bool = setting(
        False, Group.FLEET, "Node pools: put each rank on a node with its role as a Ray resource.")
    pool_nodes: Count | None = setting(
        None, Group.FLEET, "The pools have this many nodes in all: wait for them, and refuse "
        "workers that do not fit.", shown_default="any number, so workers wait for more")
    fleet_name: str | None = setting(
        None, Group.FLEET, "Leave the fleet running when this command ends, but for Ctrl-C. The "
        "next with this name takes it over.", metavar="NAME")
    controller_port: Port = setting(
        0, Group.FLEET, "The controller's port, for sidecars; 0 picks a free one.")
    step_timeout_seconds: Count = setting(
        300, Group.FAILOVER, "Restart a worker whose step, or silence while loading, is longer.")

    tensor_parallel: Count = setting(
        1, Group.PARALLELISM, "Tensor-parallel ranks in each worker.", verify=True)
    prefill_tensor_parallel: Count | None = setting(
        None, Group.PARALLELISM, "Overrides --tensor-parallel for prefill workers.", verify=True)
    decode_tensor_parallel: Count | None = setting(
        None, Group.PARALLELISM, "Overrides --tensor-parallel for decode workers.", verify=True)
    data_parallel: Count = setting(
        1, Group.PARALLELISM, "Data-parallel attention: groups of ranks in each worker, which have "
        "their own requests and KV cache and share the experts.", verify=True)
    prefill_data_parallel: Count | None = setting(
        None, Group.PARALLELISM, "Overrides --data-parallel for prefill workers.", verify=True)
    decode_data_parallel: Count | None = setting(
        None, Group.PARALLELISM, "Overrides --data-parallel for decode workers.", verify=True)
    pipeline_parallel: Count = setting(
        1, Group.PARALLELISM, "Pipeline stages in each worker.", verify=True)
    prefill_pipeline_parallel: Count | None = setting(
        None, Group.PARALLELISM, "Overrides --pipeline-parallel for prefill workers.", verify=True)
    decode_pipeline_parallel: Count | None = setting(
        None, Group.PARALLELISM, "Overrides --pipeline-parallel for decode workers.", verify=True)
    expert_parallel: bool = setting(
        False, Group.PARALLELISM, "Give each rank whole experts, not a shard of every expert.",
        verify=True)
    prefill_expert_parallel: bool = setting(
        False, Group.PARALLELISM, "--expert-parallel for prefill workers only.", verify=True)
    decode_expert_parallel: bool = setting(
        False, Group.PARALLELISM, "--expert-parallel for decode workers only.", verify=True)

    def __post_init__(self) -> None:
        if self.pools and not self.ray_address:
            raise ConfigError("--pools needs --ray-address: a private Ray has one node")
        if self.prefix_cache_dir and self.no_prefix_cache:
            raise ConfigError("--prefix-cache-dir cannot be used with --no-prefix-cache")
        if self.prefix_cache_dir and self.prefix_cache_host_gib == 0:
            raise ConfigError("--prefix-cache-dir needs --prefix-cache-host-gib above 0")
        if self.pool_nodes and not self.pools:
            raise ConfigError("--pool-nodes needs --pools")
        if self.fleet_name and not (self.ray_address and self.cluster_secret_file):
            raise ConfigError("--fleet-name needs --ray-address and --cluster-secret-file")
        for role in ROLES:
            self.for_role(role)
            if (most := self.most_workers(role)) and most < self.workers(role):
                raise ConfigError(f"--max-{role} {most} is below --{role} {self.workers(role)}")

    def workers(self, role: Role) -> int:
        return 1 if (count := getattr(self, role)) is None else count

    def for_role(self, role: Role) -> "ServeConfig":
        """The settings of this role's workers."""
        own = {k.replace("-", "_"): v for k, v in getattr(self, f"{role}_settings").items()}
        if shared := sorted(own.keys() - ROLE_SETTINGS):
            takes = ", ".join(ROLE_SETTINGS)
            raise ConfigError(f"--{role}-settings takes {takes}, not {shared[0]!r}")
        try:
            return replace(self, prefill_settings={}, decode_settings={}, **own) if own else self
        except ConfigError as error:
            raise ConfigError(f"--{role}-settings: {error}") from None

    def layout(self, role: Role) -> Layout:
        """The parallel layout of each worker of this role."""
        own = (getattr(self, f"{role}_{kind}_parallel") for kind in Layout._fields)
        shared = (getattr(self, f"{kind}_parallel") for kind in Layout._fields)
        return Layout._make(a or b for a, b in zip(own, shared, strict=True))

    def with_layouts(self, prefill: Layout, decode: Layout) -> "ServeConfig":
        """These settings, with other parallel layouts."""
        sizes: dict[str, Any] = {}
        for prefix, layout in {"": Layout(), "prefill_": prefill, "decode_": decode}.items():
            sizes |= {f"{prefix}{kind}_parallel": n for kind, n in layout._asdict().items()}
        return replace(self, **sizes)

    def ranks(self, role: Role) -> int:
        """Ranks in each worker of this role."""
        return self.layout(role).ranks

    def most_workers(self, role: Role) -> int | None:
        """The autoscaler's upper limit, or None if the role is not autoscaled."""
        return getattr(self, f"max_{role}")

    @classmethod
    def load(
        cls, file: Path | None, flags: Mapping[str, Any], note: Note = silent
    ) -> "ServeConfig":
        """The YAML file's values, overridden by the flags that were given. Either may use vLLM's
        names; `note` gets a line for each that does not do what it does there."""
        given = Given(cls.__dataclass_fields__, file, flags, note)
        values, kernel = given.values, parse_kernels(given.in_file.get("kernel"))
        values["kernel"] = kernel | parse_kernels(values.get("kernel"))
        if "model" not in values:
            raise ConfigError("name a model: disagg serve MODEL")
        config = given.build(cls)
        if config.watch_config and not file:
            raise ConfigError("--watch-config needs --config")
        return config
# fmt: on
