"""Applies --hf-overrides and --tokenizer to a checkpoint, whose own files are never changed."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from disagg.common import hub
from disagg.common.errors import ConfigError

_VOCABULARIES = "tokenizer.json", "tiktoken.model"
_TOKENIZER_FILES = *_VOCABULARIES, "tokenizer_config.json", "chat_template.jinja"


def with_overrides(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """config.json with these keys replaced. Where the language model's keys are in `text_config`,
    they may be given inside that or at the top level."""
    if not isinstance(text := document.get("text_config"), dict):
        return {**document, **overrides}
    top = dict(overrides)
    if not isinstance(nested := top.pop("text_config", {}), dict):
        raise ConfigError("--hf-overrides: text_config must be an object")
    inner = {key: value for key, value in top.items() if key in text or key not in document}
    outer = {key: value for key, value in top.items() if key in document}
    return {**document, **outer, "text_config": text | inner | nested}


@contextmanager
def overlay(
    folder: Path, overrides: Mapping[str, Any], tokenizer: Path | None = None
) -> Iterator[Path]:
    """A temporary folder of links to the checkpoint's files, with its own config.json and
    tokenizer. Whatever reads a checkpoint, transformers included, then sees the same model."""
    if not (overrides or tokenizer):
        yield folder
        return
    files = {file.name: file for file in folder.iterdir() if file.name != "config.json"}
    if tokenizer:
        if not any((tokenizer / name).exists() for name in _VOCABULARIES):
            raise ConfigError(f"--tokenizer {tokenizer} has no {' or '.join(_VOCABULARIES)}")
        files |= {name: tokenizer / name for name in _TOKENIZER_FILES}
        code = (Path(file).parts[0] for file in hub.PROMPT_CODE if (tokenizer / file).exists())
        files |= {name: tokenizer / name for name in code}
    document = with_overrides(hub.read_json(folder / "config.json"), overrides)
    with tempfile.TemporaryDirectory(prefix="disagg") as links:
        for name, file in files.items():
            if file.exists():
                Path(links, name).symlink_to(file.absolute())
        Path(links, "config.json").write_text(json.dumps(document))
        yield Path(links)
