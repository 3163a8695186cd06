import sys

import typer

from disagg.cli.demo import demo
from disagg.cli.generate import generate
from disagg.cli.serve import serve
from disagg.cli.status import status
from disagg.cli.verify import verify
from disagg.errors import DisaggError

app = typer.Typer(
    help="Disaggregated inference for models built on KDA and sparse MLA.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, generate, status, verify, demo):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="disagg")
    except DisaggError as error:
        sys.exit(f"error: {error}")
