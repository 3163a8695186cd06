"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from disagg.common.errors import ModelError
from disagg.common.settings import EngineConfig

log = logging.getLogger(__name__)

_Config = TypeVar("_Config", bound=EngineConfig)
_INDEX = "model.safetensors.index.json"
# Files of a checkpoint that say how its prompt is written. Downloading one does not run it.
DEEPSEEK_V32_ENCODER, KIMI_K3_ENCODER = "encoding/encoding_dsv32.py", "encoding_k3.py"
KIMI_TOKENIZER, KIMI_TOOLS = "tokenization_kimi.py", "tool_declaration_ts.py"
PROMPT_CODE = DEEPSEEK_V32_ENCODER, KIMI_K3_ENCODER, KIMI_TOKENIZER, KIMI_TOOLS
# Files in which a tool declares its format, while config.json may look like a 16-bit model's.
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_SMALL = ["*.json", "*.jinja", "tiktoken.model", *PROMPT_CODE]
_WANTED = [*_SMALL, "*.safetensors"]
_OTHER_FORMATS = ["*/*.json", "*/*.jinja", "*/*.safetensors", "consolidated*"]


def pin(config: _Config, *, weights: bool = True) -> tuple[_Config, Path]:
    """Finds the model's folder. In the settings that it returns, each hub name has one commit, so
    that no worker, however late it starts, fetches another."""
    folder = locate(config.model, config.revision, config.download_dir, weights=weights)
    if not _local_folder(config.model):
        log.info("%s is at commit %s", config.model, folder.name)
        config = replace(config, revision=folder.name)
    if (tokenizer := locate_tokenizer(config)) and not _local_folder(str(config.tokenizer)):
        log.info("the tokenizer %s is at commit %s", config.tokenizer, tokenizer.name)
        config = replace(config, tokenizer_revision=tokenizer.name)
    return config, folder


def locate(
    model: str, revision: str | None = None, cache: str | None = None, *, weights: bool = True
) -> Path:
    """The model's folder, downloaded if need be. A host that runs no worker needs no `weights`."""
    folder = _local_folder(model) or _from_hub(model, revision, cache, weights)
    read_json(folder / "config.json")
    if weights:
        weight_files(folder)
    return folder.absolute()


def locate_tokenizer(config: EngineConfig) -> Path | None:
    """The folder of any --tokenizer, downloaded if need be. It need not hold a model."""
    if not (name := config.tokenizer):
        return None
    revision = config.tokenizer_revision or (config.revision if name == config.model else None)
    return _local_folder(name) or _from_hub(name, revision, config.download_dir, weights=False)


def read_config(
    model: str, revision: str | None = None, cache: str | None = None
) -> dict[str, Any]:
    """The model's config.json, with any quantization that another file declares. Nothing else is
    downloaded, or need be there."""
    if folder := _local_folder(model):
        return config_in(folder)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def read(name: str) -> dict[str, Any]:
        try:
            file = hf_hub_download(model, name, revision=revision, cache_dir=cache)
        except Exception as error:
            if name in _QUANTIZATION_FILES and isinstance(error, EntryNotFoundError):
                return {}
            raise _not_on_hub(model, error) from None
        return read_json(Path(file))

    return _with_quantization(read)


def config_in(folder: Path) -> dict[str, Any]:
    """As `read_config`, for a folder."""
    return _with_quantization(
        lambda name: read_json(folder / name, optional=name in _QUANTIZATION_FILES)
    )


def end_tokens(folder: Path) -> frozenset[int]:
    """The end-of-sequence (EOS) token ids, from all of the checkpoint's configs. Without a
    generation config, the tokenizer's counts too: Qwen3.5's config.json has only a text's end."""
    config, found = read_json(folder / "config.json"), set[int]()
    generation = read_json(folder / "generation_config.json", optional=True)
    for source in (generation, config, config.get("text_config") or {}):
        ends = source.get("eos_token_id")
        found.update([ends] if isinstance(ends, int) else ends or ())
    if generation.get("eos_token_id") is None:
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        end, added = settings.get("eos_token"), settings.get("added_tokens_decoder") or {}
        text = end.get("content") if isinstance(end, dict) else end
        found.update(int(number) for number, token in added.items() if token["content"] == text)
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


def _with_quantization(read: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    document = read("config.json")
    sections = document, document.get("text_config")
    if any(isinstance(s, dict) and s.get("quantization_config") for s in sections):
        return document
    for name, method in _QUANTIZATION_FILES.items():
        if declared := read(name):
            inner = declared.get("quantization")
            settings = inner if isinstance(inner, dict) else declared
            return document | {"quantization_config": {"quant_method": method, **settings}}
    return document


def _local_folder(model: str) -> Path | None:
    """None if `model` may be a name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise ModelError(f"model {model} not found: there is no such folder")
    return None


def _from_hub(name: str, revision: str | None, cache: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow, and a sidecar has no use for it

    wanted = _WANTED if weights else _SMALL
    options: dict[str, Any] = dict(
        allow_patterns=wanted, ignore_patterns=_OTHER_FORMATS, cache_dir=cache
    )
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
    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") == "TikTokenTokenizer":
        return (folder / "tiktoken.model").exists() and (folder / KIMI_TOKENIZER).exists()
    if read_json(folder / "config.json").get("model_type") != "deepseek_v32":
        return True
    files = DEEPSEEK_V32_ENCODER, "chat_template.jinja"
    return "chat_template" in settings or any((folder / file).exists() for file in files)


def _not_on_hub(name: str, error: Exception) -> ModelError:
    """Wraps any error of the hub client: its own, its HTTP library's or the system's."""
    reason = str(error).strip().split("\n")[0]
    return ModelError(f"model {name} not found, as a folder or on the hub: {reason}")
