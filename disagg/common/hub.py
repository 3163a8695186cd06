"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from disagg.common.errors import ModelError

_INDEX = "model.safetensors.index.json"
_SMALL = ["*.json", "*.jinja", "tiktoken.model"]
_WANTED = [*_SMALL, "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]


def locate(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder, downloaded if need be. A host that runs no worker needs no `weights`."""
    folder = _local_folder(model) or _from_hub(model, revision, weights)
    read_json(folder / "config.json")
    if weights:
        weight_files(folder)
    return folder.absolute()


def locate_tokenizer(name: str) -> Path:
    """The folder of --tokenizer, downloaded if need be. It need not hold a model."""
    return _local_folder(name) or _from_hub(name, None, weights=False)


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """The model's config.json. Nothing else is downloaded, or need be there."""
    if folder := _local_folder(model):
        return read_json(folder / "config.json")
    from huggingface_hub import hf_hub_download

    try:
        file = hf_hub_download(model, "config.json", revision=revision)
    except Exception as error:
        raise _not_on_hub(model, error) from None
    return read_json(Path(file))


def end_tokens(folder: Path) -> frozenset[int]:
    """The end-of-sequence (EOS) token ids, from all of the checkpoint's configs."""
    config, found = read_json(folder / "config.json"), set[int]()
    generation = read_json(folder / "generation_config.json", optional=True)
    for source in (generation, config, config.get("text_config") or {}):
        ends = source.get("eos_token_id")
        found.update([ends] if isinstance(ends, int) else ends or ())
    return frozenset(found)


def weight_files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    else:
        names = ["model.safetensors"]
    for name in names:
        if not (folder / name).is_file():
            raise ModelError(f"{folder} has no {name}; weights must be in safetensors files")
    return [folder / name for name in names]


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not file.exists():
        return {}
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ModelError(f"{file} must hold a JSON object")
    return document


def _local_folder(model: str) -> Path | None:
    """None if `model` may be a name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise ModelError(f"model {model} not found: there is no such folder")
    return None


def _from_hub(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow, and a sidecar has no use for it

    wanted = _WANTED if weights else _SMALL
    options: dict[str, Any] = dict(allow_patterns=wanted, ignore_patterns=_OTHER_FORMATS)
    try:
        folder = Path(snapshot_download(name, revision=revision, local_files_only=True, **options))
        if weights:
            weight_files(folder)
        # Another program may have fetched the weights alone.
        if (folder / "config.json").exists() and _has_its_tokenizer(folder):
            return folder
    except (OSError, ValueError, ModelError):
        pass
    try:
        return Path(snapshot_download(name, revision=revision, **options))
    except Exception as error:
        raise _not_on_hub(name, error) from None


def _has_its_tokenizer(folder: Path) -> bool:
    kind = read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    return kind != "TikTokenTokenizer" or (folder / "tiktoken.model").exists()


def _not_on_hub(name: str, error: Exception) -> ModelError:
    """Wraps any error of the hub client: its own, its HTTP library's or the system's."""
    reason = str(error).strip().split("\n")[0]
    return ModelError(f"model {name} not found, as a folder or on the hub: {reason}")
