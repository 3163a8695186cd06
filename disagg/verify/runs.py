"""Runs the prompts of `disagg verify` through a fleet, with and without a KV transfer."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import grpc
import numpy as np

from disagg.common.errors import ConfigError, DisaggError
from disagg.gateway.server import Gateway
from disagg.gateway.validation import make_job
from disagg.v1.controller_pb2 import Endpoint
from disagg.v1.inference_pb2 import GenerateRequest, Sampling, Stopping, TokenIds
from disagg.v1.worker_pb2 import DecodeRequest
from disagg.v1.worker_pb2_grpc import DecodeStub

NEW_TOKENS, ALTERNATIVES = 32, 8
TOLERANCE = 1e-3  # of a log-probability, where nothing is rounded differently


class Run(NamedTuple):
    prompt: Sequence[int]
    tokens: list[int]
    top_ids: np.ndarray  # [tokens, alternatives]
    top_logprobs: np.ndarray
    transferred_tokens: int

    @property
    def sequence(self) -> list[int]:
        """The tokens that the model was given."""
        return [*self.prompt, *self.tokens[:-1]]


async def run_both_ways(gateway: Gateway, top_k: int) -> tuple[Endpoint, list[Run], list[Run]]:
    """Runs each prompt disaggregated, then colocated; one at a time, so that both round alike.
    Where the GPUs hold only one worker, there are no disaggregated runs."""
    fleet = gateway.core.fleet
    prefill, decode = fleet.members[0].endpoint, fleet.members[-1].endpoint
    longest = min(prefill.max_model_len, decode.max_model_len) - NEW_TOKENS
    # Odd, so that it ends inside a page and inside a group of the indexer's pooled keys.
    past_both = max(top_k, prefill.chunk_size) + 70 | 1
    if past_both > longest:
        raise ConfigError(
            f"a prompt longer than top-k and a chunk needs {past_both + NEW_TOKENS} tokens, but "
            f"{longest + NEW_TOKENS} fit: lower --chunk-size or raise --cache-tokens"
        )
    rng = random.Random(0)
    lengths = sorted({past_both, top_k + 3, 67, 1}, reverse=True)
    prompts = [[rng.randrange(decode.vocab_size) for _ in range(n)] for n in lengths]
    moved = prompts if len(fleet.members) > 1 else []
    # The prompts take turns among the data-parallel groups.
    senders, decoders = ([e.address, *e.group_addresses] * len(prompts) for e in (prefill, decode))
    split = [
        await _run_prompt(gateway, *run) for run in zip(decoders, senders, moved, strict=False)
    ]
    colocated = [await _run_prompt(gateway, decoders[n], "", p) for n, p in enumerate(prompts)]
    return decode, split, colocated


async def _run_prompt(gateway: Gateway, decode: str, prefill: str, prompt: list[int]) -> Run:
    core = gateway.core
    request = GenerateRequest(
        tokens=TokenIds(ids=prompt),
        sampling=Sampling(temperature=0, repetition_penalty=1),
        stopping=Stopping(max_tokens=NEW_TOKENS, ignore_eos=True),
        logprobs=ALTERNATIVES,
    )
    job = make_job(request, core.model_info, await core.fleet.wait_until_ready())
    stub = DecodeStub(core.fleet.channels.to(decode))
    try:
        events = [e async for e in stub.Generate(DecodeRequest(job=job, prefill_address=prefill))]
    except grpc.aio.AioRpcError as error:
        raise DisaggError(f"a prompt of {len(prompt)} tokens failed: {error.details()}") from None
    steps = [step for event in events for step in event.logprobs]
    return Run(
        prompt,
        [token for event in events for token in event.token_ids],
        np.array([step.top_ids for step in steps]),
        np.array([step.top_logprobs for step in steps]),
        sum(event.transferred_tokens for event in events),
    )
