"""Flags that several commands share. None means "not given", so that a file's value can stand."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from disagg.common.settings import CHOICES


def _one_of(name: str, default: object) -> str:
    return f"One of {', '.join(map(str, CHOICES[name]))}. Default: {default}."


Device = Annotated[str | None, Option(help=_one_of("device", "auto"))]
Dtype = Annotated[str | None, Option(help=_one_of("dtype", "auto"))]
Quantization = Annotated[
    str | None, Option(help="fp8: quantise a 16-bit checkpoint while loading it.")
]
TensorParallel = Annotated[int | None, Option(help="Ranks in each worker. Default: 1.")]
KvCacheDtype = Annotated[str | None, Option(help=_one_of("kv_cache_dtype", "auto, as --dtype"))]
KvScaleFormat = Annotated[
    str | None, Option(help=_one_of("kv_scale_format", "auto, arbitrary_fp32 for GLM models"))
]
SpeculativeTokens = Annotated[
    int | None, Option(help="Drafts a step, from the checkpoint's MTP layer. Default: 0.")
]
HostCacheGib = Annotated[
    int | None,
    Option(help="Keep sparse MLA's latents in this much host memory, on each decode rank."),
]
Kernels = Annotated[str | None, Option(help=_one_of("kernels", "auto"))]
Kernel = Annotated[
    list[str] | None, Option(metavar="OP=BACKEND", help="The backend of one operation. Repeatable.")
]
PageSize = Annotated[int | None, Option(help="Tokens in a page. " + _one_of("page_size", 64))]
ChunkSize = Annotated[
    int | None, Option(help="Most prompt tokens in a step. Default: 8192 on a GPU, 512 on a CPU.")
]
CacheTokens = Annotated[
    int | None, Option(help="Each worker's paged cache. Default: the memory that is left.")
]
RayAddress = Annotated[
    str | None, Option(help="Join this Ray cluster. Default: start a private one.")
]

API_KEY = "DISAGG_API_KEY"  # unlike a flag, the environment is hidden from other users
ApiKey = Annotated[str | None, Option(envvar=API_KEY, help="If the gateway asks for one.")]
HttpAddress = Annotated[str, Option(help="The gateway's HTTP address, https://... or unix:PATH.")]
Tls = Annotated[bool, Option("--tls", help="Use TLS.")]
TlsCa = Annotated[
    Path | None, Option(help="Use TLS, and trust this PEM file in place of the usual authorities.")
]


def _door(about: str, *names: str, metavar: str = "FILE", envvar: str | None = None) -> Any:
    return Option(
        *names, help=about, metavar=metavar, envvar=envvar, rich_help_panel="Keys and TLS"
    )


# What `serve` and `gateway` share.
Config = Annotated[
    Path | None, Option(help="A YAML file with these flags as keys; a flag overrides it.")
]
Host = Annotated[str | None, Option(help="Where to listen. Default: 127.0.0.1.")]
GrpcPort = Annotated[int | None, Option(help="0 picks a free one. Default: 50051.")]
HttpPort = Annotated[int | None, Option(help="0 picks a free one. Default: 8000.")]
UnixSocket = Annotated[
    str | None, Option(metavar="PATH", help="A Unix socket, in place of the port.")
]
LogFormat = Annotated[
    str | None, Option(help=_one_of("log_format", "auto, text on a terminal and JSON otherwise"))
]
NoRequestLog = Annotated[
    bool | None, Option("--no-request-log", help="Leave out the lines for each request.")
]
ApiKeys = Annotated[
    list[str] | None,
    _door("A key that clients must send. Repeatable.", metavar="KEY", envvar=API_KEY),
]
ApiKeyFile = Annotated[str | None, _door("Such keys, one a line.")]
AllowUnauthenticated = Annotated[
    bool | None,
    _door("Allow a --host beyond loopback with no key.", "--allow-unauthenticated", metavar=""),
]
TlsCert = Annotated[str | None, _door("The gateway's PEM certificate chain.")]
PrivateKey = Annotated[str | None, _door("Its private key.")]
ClusterSecretFile = Annotated[
    str | None,
    _door("The secret of internal calls. Default: a random one, shared on this host with you."),
]
ClusterTlsCert = Annotated[
    str | None, _door("For mutual TLS on internal calls: a certificate for the name disagg.")
]
ClusterTlsCa = Annotated[str | None, _door("The authority that signed it.")]
