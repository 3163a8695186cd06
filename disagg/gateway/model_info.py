"""Model info: the tokenizer, chat template and sampling defaults that the gateway needs."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.common.overlay import overlay
from disagg.common.settings import ServeConfig
from disagg.gateway.chat.renderer import ChatRenderer, renderer_for
from disagg.tokenizer import tiktoken_model
from disagg.tokenizer.tokenizer import Tokenizer, read_tokenizer
from disagg.v1.controller_pb2 import ModelFiles
from disagg.v1.inference_pb2 import Sampling

_TEMPLATE, _TOKENIZER = "chat_template.jinja", "tokenizer.json"
_CONFIGS = "config.json", "generation_config.json", "tokenizer_config.json"
_FILES = *_CONFIGS, _TOKENIZER, tiktoken_model.FILE, _TEMPLATE
_DEFAULTS: dict[str, Any] = dict(
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
)


@dataclass(frozen=True)
class ModelInfo:
    name: str
    model_type: str
    tokenizer: Tokenizer | None  # None: token ids only
    render_chat: ChatRenderer
    sampling_defaults: Sampling
    end_tokens: frozenset[int]

    @classmethod
    def read(cls, folder: Path, name: str, chat_template: str | None = None) -> "ModelInfo":
        config = hub.read_json(folder / "config.json")
        generation = hub.read_json(folder / "generation_config.json", optional=True)
        family = str(config.get("model_type"))
        given = {key: generation[key] for key in _DEFAULTS if generation.get(key) is not None}
        if given.get("top_k") == -1:  # some publishers' way to say "all"
            del given["top_k"]
        try:
            defaults = Sampling(**_DEFAULTS | given)
        except (TypeError, ValueError) as error:
            raise ModelError(f"generation_config.json has a bad sampling value: {error}") from None
        return cls(
            name,
            family,
            read_tokenizer(folder),
            renderer_for(family, folder, chat_template),
            defaults,
            hub.end_tokens(folder),
        )

    @classmethod
    def unpack(cls, packed: ModelFiles) -> "ModelInfo":
        try:
            with tempfile.TemporaryDirectory(prefix="disagg") as folder:
                for name in set(_FILES) & set(packed.files):
                    Path(folder, name).write_bytes(packed.files[name])
                return cls.read(Path(folder), packed.name)
        except OSError as error:
            raise ModelError(f"cannot unpack the model's tokenizer: {error}") from None


def load_model_info(folder: Path, config: ServeConfig) -> tuple[ModelInfo, ModelFiles]:
    """The model as the settings have it, and the same packed for sidecars."""
    name, template = config.served_model_name or config.model, config.chat_template
    with overlay(folder, config.hf_overrides, config.tokenizer) as files:
        return ModelInfo.read(files, name, template), pack_model_files(files, name, template)


def pack_model_files(folder: Path, name: str, chat_template: str | None = None) -> ModelFiles:
    """Packs the files that `ModelInfo.read` needs, for a sidecar without the checkpoint."""
    paths = {file: folder / file for file in _FILES if (folder / file).exists()}
    if chat_template:
        paths[_TEMPLATE] = Path(chat_template)
    packed = ModelFiles(name=name, files={file: path.read_bytes() for file, path in paths.items()})
    if _TOKENIZER in paths:
        packed.files[_TOKENIZER] = _compact(hub.read_json(paths[_TOKENIZER]))
    packed.digest = hashlib.sha256(packed.SerializeToString(deterministic=True)).hexdigest()
    return packed


def _compact(tokenizer: dict[str, Any]) -> bytes:
    """Rewrites BPE merges from pairs to lines, which take half the memory to load. A line cannot
    hold a token with a space, and the library skips one that starts with "#version"."""
    merges = tokenizer["model"].get("merges") or []
    lines = [" ".join(pair) for pair in merges if isinstance(pair, list)]
    safe = [line for line in lines if line.count(" ") == 1 and not line.startswith("#version")]
    if merges and len(safe) == len(merges):
        tokenizer["model"]["merges"] = lines
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")).encode()
