"""`disagg verify`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from disagg.cli import options
from disagg.cli.address import grpc_target
from disagg.cli.arguments import SettingsCommand
from disagg.cli.flags import declared, print_note, with_flags
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig
from disagg.common.settings_base import about, choices


class VerifyCommand(SettingsCommand):
    """--kernels without a backend stands for --kernel-table. Typer has no optional values."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        spelt = [
            "--kernel-table" if word == "--kernels" and not _may_be_backend(following) else word
            for word, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(context, spelt)


def _may_be_backend(word: str) -> bool:
    """True for a misspelt backend too, so that the error names --kernels."""
    other = word.startswith("-") or "/" in word or Path(word).is_dir()
    return word in choices(ServeConfig.__dataclass_fields__["kernels"].type) or not other


@with_flags([field for field in declared(ServeConfig) if about(field).verify])
def verify(
    kernel_table: Annotated[
        bool,
        Option(
            "--kernel-table",
            help="Only compare each kernel with its reference; this needs no model or weights. "
            "--kernels alone does the same.",
        ),
    ] = False,
    sanity: Annotated[
        bool,
        Option(
            "--sanity",
            help="Only check that a trained model predicts English and finds keys in a long "
            "prompt; this needs no reference. Without a model, it asks the service at --address.",
        ),
    ] = False,
    address: options.AnyAddress = None,
    api_key: options.ApiKey = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
    **flags: Any,
) -> None:
    """Compare disaggregated, colocated and transformers' log-probabilities; fail if they differ."""
    model = flags.get("model")
    if (address and (model or not sanity)) or (sanity and kernel_table):
        raise ConfigError("--sanity takes either a model or --address, which is for it alone")
    if not (model or sanity or kernel_table or "kernels" in flags or "kernel" in flags):
        raise ConfigError("name a model, or check the kernels alone: disagg verify --kernels")
    fixed = dict(model=model or "", grpc_port=0, http_port=0)
    config = ServeConfig.load(None, flags | fixed, print_note)
    if sanity and model:
        from disagg.launcher.service import run_service
        from disagg.verify.sanity import check_service

        passed = run_service(config, lambda gateway: check_service(gateway.grpc_address))
    elif sanity:
        from disagg.verify.sanity import check_service

        target = grpc_target(address, tls, tls_ca)
        passed = asyncio.run(check_service(target.address, api_key, target.tls))
    elif kernel_table or not model:
        from disagg.verify.kernel_table import print_kernel_table

        passed = print_kernel_table(config)
    else:
        from disagg.verify.compare import run_verification

        passed = run_verification(config)
    if not passed:
        raise Exit(1)
