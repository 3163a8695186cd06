"""The `disagg` command and its subcommands."""

import sys
from typing import Annotated

import typer

from disagg import __version__
from disagg.cli.arguments import SettingsCommand
from disagg.cli.bench import bench
from disagg.cli.demo import demo
from disagg.cli.generate import generate
from disagg.cli.scale import restart, scale
from disagg.cli.serve import gateway, serve
from disagg.cli.status import status
from disagg.cli.verify import VerifyCommand, verify
from disagg.client import RequestError
from disagg.common.errors import DisaggError

app = typer.Typer(
    help="Disaggregated inference for models built on KDA and sparse MLA.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_CLASSES = dict(serve=SettingsCommand, gateway=SettingsCommand, verify=VerifyCommand)
for command in (serve, gateway, generate, status, scale, restart, verify, bench, demo):
    app.command(cls=_CLASSES.get(command.__name__))(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"disagg {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="disagg")
    except (DisaggError, RequestError) as error:
        sys.exit(f"error: {error}")
