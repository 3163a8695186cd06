"""The Python files in which some checkpoints keep the wording of their prompt.

A file is read as data where that is enough. It is run only with --trust-remote-code.
"""

import ast
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from disagg.common.errors import ModelError
from disagg.gateway.chat.formats.conversation import ChatError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptCode:
    folder: Path
    trusted: bool

    def source(self, file: str) -> bytes | None:
        try:
            return (self.folder / file).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ModelError(f"cannot read {file}: {error}") from None

    def constant(self, file: str, name: str) -> str | None:
        """The string that the file assigns to `name`. None if the checkpoint lacks the file."""
        if (source := self.source(file)) is None:
            return None
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError) as error:
            raise ModelError(f"cannot read {file}: {error}") from None
        for statement in reversed(statements):
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(target)], value=ast.Constant(str(text)))
                    | ast.AnnAssign(target=ast.Name(target), value=ast.Constant(str(text)))
                ) if target == name:
                    return text
        raise ModelError(f"{file} has no string {name}; give --chat-template")

    def obstacle(self, file: str) -> str | None:
        """What the server's operator must do before the file can be run."""
        if self.source(file) is None:
            return missing(file) + ", and --trust-remote-code"
        if not self.trusted:
            return (
                f"its wording is in the checkpoint's {file}, which runs only if the server, and "
                "any sidecar, is started with --trust-remote-code"
            )
        return None

    def function(self, file: str, name: str) -> Callable[..., Any]:
        """Runs the file and returns a function of it, whose failures are ChatErrors."""
        if obstacle := self.obstacle(file):
            raise ModelError(obstacle)
        log.info("running the checkpoint's %s", file)
        # The folder stays off the import path, so no other file of the checkpoint can be imported.
        module = ModuleType(f"disagg_checkpoint_{Path(file).stem}")
        sys.modules[module.__name__] = module  # dataclasses look there
        try:
            exec(compile(self.source(file) or b"", file, "exec"), vars(module))
            function = getattr(module, name)
        except Exception as error:
            raise ModelError(f"cannot load {name} from {file}: {error!r}") from None

        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except Exception as error:
                raise ChatError(f"the checkpoint's {file} failed: {error}") from None

        return call


def missing(file: str) -> str:
    return (
        f"its wording is in the publisher's {file}, which this checkpoint lacks: give the server "
        "the publisher's model as --tokenizer"
    )


def refusal(what: str, obstacle: str) -> Callable[..., NoReturn]:
    """Warns at start-up, and returns a function that refuses a chat with `what`."""
    log.warning("a chat with %s will be refused: %s", what, obstacle)

    def refuse(*_: object) -> NoReturn:
        raise ChatError(f"cannot write this model's prompt for a chat with {what}: {obstacle}")

    return refuse
