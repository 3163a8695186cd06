"""What the gateway knows of a model from its small files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg import hub
from disagg.errors import ModelError
from disagg.gateway.chat import ChatRenderer, renderer_for
from disagg.gateway.text import Vocabulary
from disagg.v1.inference_pb2 import Sampling

_NEUTRAL: dict[str, Any] = dict(
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
)


@dataclass(frozen=True)
class ModelCard:
    name: str
    model_type: str
    vocabulary: Vocabulary | None  # None: token ids only
    render_chat: ChatRenderer
    sampling_defaults: Sampling
    end_tokens: frozenset[int]

    @classmethod
    def read(cls, folder: Path, name: str, chat_template: str | None = None) -> "ModelCard":
        config = hub.read_json(folder / "config.json")
        generation = hub.read_json(folder / "generation_config.json", optional=True)
        family, tokenizer = str(config.get("model_type")), folder / "tokenizer.json"
        given = {key: generation[key] for key in _NEUTRAL if generation.get(key) is not None}
        if given.get("top_k") == -1:  # some publishers' way to say "all"
            del given["top_k"]
        try:
            defaults = Sampling(**_NEUTRAL | given)
        except (TypeError, ValueError) as error:
            raise ModelError(f"generation_config.json has a bad sampling value: {error}") from None
        end_tokens: set[int] = set()
        for source in (generation, config, config.get("text_config") or {}):
            ends = source.get("eos_token_id")
            end_tokens.update([ends] if isinstance(ends, int) else ends or ())
        return cls(
            name,
            family,
            Vocabulary(tokenizer) if tokenizer.exists() else None,
            renderer_for(family, folder, chat_template),
            defaults,
            frozenset(end_tokens),
        )
