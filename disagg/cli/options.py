"""Flags that several commands share, and that are not settings."""

from pathlib import Path
from typing import Annotated

from typer import Option

from disagg.client import DEFAULT_ADDRESS
from disagg.common.settings import API_KEY_VARIABLE

Config = Annotated[
    Path | None, Option(help="A YAML file with these flags as keys; a flag overrides it.")
]
ApiKey = Annotated[str | None, Option(envvar=API_KEY_VARIABLE, help="If the gateway asks for one.")]
_ADDRESS = "The gateway's HTTP address: HOST:PORT, a URL or unix:PATH."
HttpAddress = Annotated[str, Option(help=_ADDRESS)]
AnyAddress = Annotated[
    str | None, Option(help=f"{_ADDRESS} Its gRPC one works too. Default: {DEFAULT_ADDRESS}.")
]
Tls = Annotated[bool, Option("--tls", help="Use TLS.")]
TlsCa = Annotated[
    Path | None, Option(help="Use TLS, and trust this PEM file in place of the usual authorities.")
]
