"""Compiles structured output's grammars, off the engine's thread and the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.tiktoken import lltokenizer_from_encoding

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.common.overlay import overlay
from disagg.common.rpc import CallError
from disagg.common.settings import EngineConfig
from disagg.engine.sampling.grammar import GrammarState
from disagg.tokenizer import tiktoken_model
from disagg.v1.worker_pb2 import Job

THREADS = 2
_LIMITS = LLParserLimits(verbose_errors=False)  # or an error would quote the output


class Grammars:
    def __init__(self, tokenizer: LLTokenizer | None = None, lack: str = "no tokenizer") -> None:
        self._tokenizer, self._lack = tokenizer, lack
        self._threads = ThreadPoolExecutor(THREADS, "grammars")

    @classmethod
    def load(cls, config: EngineConfig, folder: Path, vocab_size: int) -> "Grammars":
        with overlay(folder, config.hf_overrides, hub.locate_tokenizer(config)) as files:
            return cls.read(files, vocab_size)

    @classmethod
    def read(cls, folder: Path, vocab_size: int) -> "Grammars":
        """Loads the model's tokenizer. An unusable one fails only the requests that need it."""
        if not (ends := sorted(hub.end_tokens(folder))):
            return cls(lack="no end-of-sequence token")
        try:
            if (file := folder / "tokenizer.json").exists():
                return cls(_from_json(file.read_text(encoding="utf-8"), vocab_size, ends))
            if (folder / tiktoken_model.FILE).exists():
                encoding = tiktoken_model.read_encoding(folder)
                size = max(vocab_size, encoding.n_vocab)
                return cls(lltokenizer_from_encoding(encoding, n_vocab=size, eos_token=ends))
        except (OSError, ValueError, ModelError) as error:
            return cls(lack=f"a tokenizer that grammars cannot use ({error})")
        return cls()

    async def state_for(self, job: Job) -> GrammarState | None:
        if not job.grammar:
            return None
        output, loop = job.tokens[job.prompt_length :], asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self.compile, job.grammar, output)

    def compile(self, grammar: str, output: list[int]) -> GrammarState:
        if self._tokenizer is None:
            message = f"the output cannot be constrained: this model has {self._lack}"
            raise CallError(grpc.StatusCode.INVALID_ARGUMENT, message)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if (grammar_state := GrammarState(matcher, output)).failure:
            raise CallError(grpc.StatusCode.INVALID_ARGUMENT, grammar_state.failure)
        return grammar_state


def _from_json(source: str, vocab_size: int, ends: list[int]) -> LLTokenizer:
    """Builds llguidance's tokenizer. The model may have more token ids than it, or fewer."""
    try:
        return LLTokenizer(source, n_vocab=vocab_size, eos_token=ends)
    except ValueError:
        return LLTokenizer(source, eos_token=ends)
