"""`disagg verify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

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
    **flags: Any,
) -> None:
    """Compare disaggregated, colocated and transformers' log-probabilities; fail if they differ."""
    model = flags.get("model")
    if not (model or kernel_table or "kernels" in flags or "kernel" in flags):
        raise ConfigError("name a model, or check the kernels alone: disagg verify --kernels")
    fixed = dict(model=model or "", grpc_port=0, http_port=0)
    config = ServeConfig.load(None, flags | fixed, print_note)
    if kernel_table or not model:
        from disagg.verify.kernel_table import print_kernel_table

        passed = print_kernel_table(config)
    else:
        from disagg.verify.compare import run_verification

        passed = run_verification(config)
    if not passed:
        raise Exit(1)
