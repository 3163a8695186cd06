"""Model info: the names, tokenizer, chat template and sampling defaults that the gateway needs."""

import hashlib
import json
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from disagg.common import hub
from disagg.common.errors import ConfigError, ModelError
from disagg.common.overlay import overlay
from disagg.common.settings import ServeConfig
from disagg.gateway import sampling_defaults
from disagg.gateway.chat import formats
from disagg.gateway.chat.renderer import RESERVED_VARIABLES, ChatRenderer, renderer_for
from disagg.tokenizer import tiktoken_model
from disagg.tokenizer.tokenizer import Tokenizer, read_tokenizer
from disagg.v1.controller_pb2 import ModelFiles
from disagg.v1.inference_pb2 import Sampling

_TEMPLATE, _TOKENIZER = "chat_template.jinja", "tokenizer.json"
_CONFIGS = "config.json", "generation_config.json", "tokenizer_config.json"
_FILES = *_CONFIGS, _TOKENIZER, tiktoken_model.FILE, _TEMPLATE, *hub.PROMPT_CODE
_FORMATS = dict(
    deepseek_v3=formats.DEEPSEEK_V3,
    deepseek_v31=formats.DEEPSEEK_V31,
    deepseek_v32=formats.DEEPSEEK_V32,
    glm45=formats.GLM,
    glm47=formats.GLM,
    hermes=formats.QWEN3,
    kimi_k2=formats.KIMI_K2,
    kimi_k3=formats.KIMI_K3,
    llama3_json=formats.LLAMA3,
    qwen3_coder=formats.QWEN3_CODER,
    qwen3_xml=formats.QWEN3_CODER,
)


@dataclass(frozen=True)
class ModelOptions:
    """The settings that change how a gateway serves the model. Sidecars get them with its files."""

    aliases: list[str] = field(default_factory=list)  # served names after the first
    generation: dict[str, Any] = field(default_factory=dict)  # over generation_config.json
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"

    @classmethod
    def of(cls, config: ServeConfig) -> "ModelOptions":
        variables = config.default_chat_template_kwargs
        if taken := [name for name in RESERVED_VARIABLES if name in variables]:
            raise ConfigError(f"--default-chat-template-kwargs cannot set {taken[0]}")
        generation = sampling_defaults.generation_overrides(
            config.generation_config, config.override_generation_config
        )
        aliases = list(config.served_model_name[1:])
        return cls(aliases, generation, variables, config.tool_call_parser, config.reasoning_parser)


_NO_OPTIONS = ModelOptions()


@dataclass(frozen=True)
class ModelInfo:
    names: tuple[str, ...]  # a request may give any
    model_type: str
    tokenizer: Tokenizer | None  # None: token ids only
    render_chat: ChatRenderer
    sampling_defaults: Sampling
    end_tokens: frozenset[int]
    max_new_tokens: int | None = None
    digest: str = ""  # of its packed files

    @property
    def name(self) -> str:
        return self.names[0]

    @classmethod
    def read(
        cls,
        folder: Path,
        name: str,
        chat_template: str | None = None,
        options: ModelOptions = _NO_OPTIONS,
        trust_remote_code: bool = False,
    ) -> "ModelInfo":
        family = str(hub.read_json(folder / "config.json").get("model_type"))
        return cls(
            tuple(dict.fromkeys([name, *options.aliases])),
            family,
            read_tokenizer(folder),
            _renderer(family, folder, chat_template, options, trust_remote_code),
            sampling_defaults.read_defaults(folder, options.generation),
            hub.end_tokens(folder),
            options.generation.get(sampling_defaults.MAX_NEW_TOKENS),
        )

    @classmethod
    def unpack(cls, packed: ModelFiles, trust_remote_code: bool = False) -> "ModelInfo":
        """The flag is the sidecar's own: no controller can make it run code."""
        options = ModelOptions(**json.loads(packed.options))
        try:
            with tempfile.TemporaryDirectory(prefix="disagg") as folder:
                for name in set(_FILES) & set(packed.files):
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_bytes(packed.files[name])
                info = cls.read(Path(folder), packed.name, None, options, trust_remote_code)
                return replace(info, digest=packed.digest)
        except OSError as error:
            raise ModelError(f"cannot unpack the model's tokenizer: {error}") from None


def load_model_info(folder: Path, config: ServeConfig) -> tuple[ModelInfo, ModelFiles]:
    """The model as the settings have it, and the same packed for sidecars."""
    name = next(iter(config.served_model_name), "") or config.model
    settings = name, config.chat_template, ModelOptions.of(config)
    with overlay(folder, config.hf_overrides, hub.locate_tokenizer(config)) as files:
        model_info = ModelInfo.read(files, *settings, config.trust_remote_code)
        packed = pack_model_files(files, *settings)
        return replace(model_info, digest=packed.digest), packed


def _renderer(
    family: str,
    folder: Path,
    chat_template: str | None,
    options: ModelOptions,
    trust_remote_code: bool,
) -> ChatRenderer:
    fmt = _FORMATS.get(options.tool_call_parser)
    renderer = renderer_for(family, folder, chat_template, fmt, trust_remote_code)
    if (parser := options.reasoning_parser) != "auto":
        # All the others look for the same markers.
        if (parser == "kimi_k3") != (renderer.fmt is formats.KIMI_K3):
            raise ConfigError(
                f"--reasoning-parser {parser} does not fit this model, whose reasoning ends with "
                f"{renderer.fmt.think_close}: leave the flag out"
            )
        renderer = replace(renderer, may_think=True)
    return replace(renderer, defaults=options.template_kwargs)


def pack_model_files(
    folder: Path, name: str, chat_template: str | None = None, options: ModelOptions = _NO_OPTIONS
) -> ModelFiles:
    """Packs the files that `ModelInfo.read` needs, for a sidecar without the checkpoint."""
    paths = {file: folder / file for file in _FILES if (folder / file).exists()}
    if chat_template:
        paths[_TEMPLATE] = Path(chat_template)
    packed = ModelFiles(name=name, files={file: path.read_bytes() for file, path in paths.items()})
    packed.options = json.dumps(asdict(options))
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
