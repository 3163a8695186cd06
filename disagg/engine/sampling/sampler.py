"""Batched sampling on the device: logit bias, penalties, bitmask, temperature, top-k/p, min-p."""

from collections.abc import Callable, Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import Draw
from disagg.engine.request import LogitBias, Token
from disagg_kernels.sampling import Rule, Rules

_GREEDY_BELOW = 1e-6


class Samples(NamedTuple):
    """Sampled tokens, with the model's own log-probabilities before any sampling parameter."""

    ids: Tensor  # [rows]
    sums: Tensor  # [rows] of the logits, which show whether all are finite
    logprobs: tuple[Tensor, Tensor, Tensor] | None  # chosen [rows]; top values and ids [rows, n]

    def to_host(self) -> "Samples":
        """Queues the copies; they may be read once the device has got this far."""
        ids, sums, *rest = (
            x.to("cpu", non_blocking=True) for x in (self.ids, self.sums, *(self.logprobs or ()))
        )
        return Samples(ids, sums, (rest[0], rest[1], rest[2]) if rest else None)

    def read(self, draws: Sequence[Draw]) -> list[Token | None]:
        """The token of each row, or None if its logits were not finite."""
        ids, sums = self.ids.tolist(), self.sums.tolist()
        chosen, values, top_ids = (
            (x.tolist() for x in self.logprobs) if self.logprobs else ([],) * 3
        )
        tokens: list[Token | None] = []
        for row, draw in enumerate(draws):
            if not isfinite(sums[row]):
                tokens.append(None)
            elif (n := draw.logprobs) is None:
                tokens.append(Token(ids[row]))
            else:
                top = tuple(top_ids[row][:n]), tuple(values[row][:n])
                tokens.append(Token(ids[row], chosen[row], *top))
        return tokens


def rule_of(draw: Draw) -> Rule:
    sampling, number, _, _, mask = draw
    temperature = sampling.temperature * (sampling.temperature >= _GREEDY_BELOW)
    limits = sampling.top_k, sampling.top_p
    return Rule(temperature, sampling.min_p, sampling.seed, number, mask, *limits)


class Sampler:
    def __init__(
        self,
        slots: int,
        vocab_size: int,
        device: torch.device,
        pick_tokens: Callable[[Tensor, Rules], Tensor],
    ) -> None:
        self._device, self._pick_tokens = device, pick_tokens
        self._greedy = Rules.send([Rule()], vocab_size, device)  # kept, so no step sends them
        # For penalties: twice a token's count in the output, plus 1 if it is in the prompt.
        self._seen = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def sample(self, logits: Tensor, draws: Sequence[Draw], slots: Sequence[int]) -> Samples:
        """Samples from each row of fp32 `logits` [rows, vocabulary], which it does not change."""
        penalised = [row for row, d in enumerate(draws) if d.sampling.penalised]
        biases = [(row, bias) for row, d in enumerate(draws) if (bias := d.sampling.logit_bias)]
        biases += [
            (row, bias)
            for row, d in enumerate(draws)
            if d.number < d.sampling.min_tokens and (bias := d.sampling.stop_bias)
        ]
        scores = logits.clone() if penalised or biases else logits
        if biases:
            self._add_biases(scores, biases)
        if penalised:
            for row in penalised:
                self._prime(slots[row], draws[row])
            rows, own_slots = self._upload(penalised), self._upload([slots[r] for r in penalised])
            scores[rows] = self._penalise(scores[rows], [draws[r] for r in penalised], own_slots)
        ids = self._pick(scores, draws)
        if penalised:
            self._seen[own_slots, ids[rows]] += 2

        logprobs = None
        if wanted := [d.logprobs for d in draws if d.logprobs is not None]:
            everything = logits.log_softmax(1)
            top = everything.topk(min(max(wanted), logits.shape[1]))
            logprobs = everything.gather(1, ids[:, None])[:, 0], top.values, top.indices
        return Samples(ids, logits.sum(1), logprobs)

    def _add_biases(self, scores: Tensor, biases: list[tuple[int, LogitBias]]) -> None:
        places = np.concatenate([row * scores.shape[1] + bias.ids for row, bias in biases])
        values = np.concatenate([bias.values for _, bias in biases])
        scores.view(-1).index_add_(0, self._upload(places), self._upload(values))

    def _prime(self, slot: int, draw: Draw) -> None:
        if draw.history is not None:
            prompt, output = np.split(np.array(draw.history), [len(draw.history) - draw.number])
            marks = 2 * np.bincount(output, minlength=self._seen.shape[1])
            marks[prompt] |= 1
            self._seen[slot] = self._upload(marks)

    def _penalise(self, scores: Tensor, draws: list[Draw], slots: Tensor) -> Tensor:
        seen = self._seen[slots]
        repetition, presence, frequency = self._columns(
            draws, "repetition_penalty", "presence_penalty", "frequency_penalty"
        )
        discouraged = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(seen > 0, discouraged, scores)
        # An extreme repetition penalty must not overflow into a tie with masked tokens.
        return (scores - presence * (seen > 1) - frequency * (seen >> 1)).clamp(-1e30, 1e30)

    def _pick(self, scores: Tensor, draws: Sequence[Draw]) -> Tensor:
        if all(d.mask is None and d.sampling.temperature < _GREEDY_BELOW for d in draws):
            if len(self._greedy.records) < len(draws):
                self._greedy = Rules.send([Rule()] * 2 * len(draws), scores.shape[1], self._device)
            records = self._greedy.records[: len(draws)]
            return self._pick_tokens(scores, self._greedy._replace(records=records))
        rules = Rules.send(list(map(rule_of, draws)), scores.shape[1], self._device)
        return self._pick_tokens(scores, rules)

    def _columns(self, draws: list[Draw], *names: str) -> tuple[Tensor, ...]:
        """A [rows, 1] tensor for each named sampling parameter."""
        values = [[getattr(d.sampling, name) for name in names] for d in draws]
        return self._upload(np.array(values, np.float32)).split(1, dim=1)

    def _upload(self, values: Sequence[int] | np.ndarray) -> Tensor:
        host = torch.as_tensor(values)
        if self._device.type == "cpu":
            return host
        pinned = torch.empty_like(host, pin_memory=True)
        pinned.numpy()[:] = host.numpy()  # PyTorch would wake, and wait for, a thread on each core
        return pinned.to(self._device, non_blocking=True)
