"""Our engine and vLLM's behind one interface, for workloads.py."""

import os
from collections import Counter, defaultdict
from typing import Any, Protocol

import torch
import triton

Profile = list[tuple[float, int, str]]  # each kernel's microseconds, launches and name
CHUNK_SIZE, MOST_REQUESTS, LONGEST = 8192, 128, 116_736


class Engine(Protocol):
    def add(self, prompts: list[list[int]], new_tokens: list[int], top_p: float | None) -> None:
        """Starts a set of requests, which are greedy without `top_p`."""

    def step(self) -> list[int]:
        """Runs one step, and returns how many tokens each request has made."""

    def clear(self) -> None: ...

    def start_profile(self) -> None: ...

    def stop_profile(self) -> Profile: ...


class Profiler:
    """Profiles the kernels of its process. vLLM mixes it into its worker."""

    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profiler.start()

    def stop_profile(self) -> Profile:
        torch.cuda.synchronize()
        self._profiler.stop()
        kernels = (e for e in self._profiler.events() if e.device_type.name == "CUDA")
        times, launches, busy_until = defaultdict[str, float](float), Counter[str](), 0.0
        for end, start, name in sorted(
            (k.time_range.end, k.time_range.start, k.name) for k in kernels
        ):
            # Kernels overlap, so each counts only from when the one before it ended.
            times[name[:100]] += end - max(start, busy_until)
            launches[name[:100]] += 1
            busy_until = end
        return sorted(((times[name], launches[name], name) for name in times), reverse=True)


class Ours(Profiler):
    """It imports the project late, since vLLM's environment need not have it."""

    def __init__(self, folder: str, cache_dtype: str, settings: dict[str, Any]) -> None:
        from disagg.common import hub
        from disagg.common.settings import EngineConfig
        from disagg.engine.startup.builder import start_engine

        own = dict(chunk_size=CHUNK_SIZE, max_seqs=MOST_REQUESTS, no_prefix_cache=True)
        config = EngineConfig(folder, kv_cache_dtype=cache_dtype, **own | settings)  # type: ignore[arg-type]
        self._engine, _ = start_engine(config, hub.locate(folder))
        self._compiled, self._programs = 0, cuda_programs()
        triton.knobs.runtime.jit_post_compile_hook = self._count_compile

    def _count_compile(self, **_: object) -> None:
        self._compiled += 1

    def compiled_since_ready(self) -> int:
        """Kernels that were compiled, or read from the disk cache."""
        return self._compiled + cuda_programs() - self._programs

    def add(self, prompts: list[list[int]], new_tokens: list[int], top_p: float | None) -> None:
        from disagg.engine.request import Request, SamplingParams

        self._requests = []
        for seed, (prompt, count) in enumerate(zip(prompts, new_tokens, strict=True)):
            sampling = SamplingParams(1.0, top_p, seed=seed) if top_p else SamplingParams()
            self._requests.append(Request(prompt, len(prompt), count, sampling))
            self._engine.scheduler.add(self._requests[-1])

    def step(self) -> list[int]:
        list(self._engine.step())
        return [request.output_length for request in self._requests]

    def clear(self) -> None:
        for request in self._requests:
            if request.output_length < request.max_tokens:
                self._engine.scheduler.remove(request)
        list(self._engine.step())


def cuda_programs() -> int:
    from disagg_kernels.cuda_program import _loaded

    return _loaded.cache_info().misses


class Vllm:
    def __init__(self, folder: str, cache_dtype: str, settings: dict[str, Any]) -> None:
        os.environ.update(  # no telemetry and no downloads
            VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1",
            GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", FLASHINFER_NO_DOWNLOAD="1",
            VLLM_HAS_FLASHINFER_CUBIN="1",
        )  # fmt: skip
        from vllm import LLM

        own = dict(
            skip_tokenizer_init=True, dtype="bfloat16", kv_cache_dtype=cache_dtype,
            enable_prefix_caching=False, max_num_batched_tokens=CHUNK_SIZE,
            max_num_seqs=MOST_REQUESTS, max_model_len=LONGEST,
            worker_extension_cls=f"{__name__}.Profiler",
        )  # fmt: skip
        self._llm, self._round = LLM(folder, **own | settings), 0

    def add(self, prompts: list[list[int]], new_tokens: list[int], top_p: float | None) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._round += 1
        self._made = {f"{self._round}-{n}": 0 for n in range(len(prompts))}
        for name, prompt, count in zip(self._made, prompts, new_tokens, strict=True):
            sampling = SamplingParams(
                temperature=1.0 if top_p else 0.0, top_p=top_p or 1.0, max_tokens=count,
                ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA,
            )  # fmt: skip
            self._llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, sampling)

    def step(self) -> list[int]:
        for output in self._llm.llm_engine.step():
            if output.request_id in self._made:
                self._made[output.request_id] += len(output.outputs[0].token_ids)
        return list(self._made.values())

    def clear(self) -> None:
        self._llm.llm_engine.abort_request(list(self._made))

    def start_profile(self) -> None:
        self._llm.collective_rpc("start_profile")

    def stop_profile(self) -> Profile:
        return self._llm.collective_rpc("stop_profile")[0]
