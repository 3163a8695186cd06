"""Batched sampling on the device: bias, penalties, mask, temperature, top-k, top-p, min-p."""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.noise import gumbel_noise
from disagg.engine.plan import Draw
from disagg.engine.request import Token

_GREEDY_BELOW = 1e-6


class Samples(NamedTuple):
    """Log-probabilities are the model's own, before any of the above."""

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
        """None stands for a row whose logits were not finite."""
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


class Sampler:
    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
        # For penalties: twice a token's count in the output, plus 1 if it is in the prompt.
        self._seen = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def sample(self, logits: Tensor, draws: Sequence[Draw], slots: Sequence[int]) -> Samples:
        """logits is [rows, vocabulary] in fp32, and is left as it is."""
        penalised = [row for row, d in enumerate(draws) if d.sampling.penalised]
        masked = [row for row, d in enumerate(draws) if d.mask is not None]
        biased = [row for row, d in enumerate(draws) if d.sampling.logit_bias]
        random = [row for row, d in enumerate(draws) if d.sampling.temperature >= _GREEDY_BELOW]
        scores = logits.clone() if penalised or masked or biased else logits
        if biased:
            self._add_bias(scores, draws)
        if penalised:
            for row in penalised:
                self._prime(slots[row], draws[row])
            rows, own_slots = self._upload(penalised), self._upload([slots[r] for r in penalised])
            scores[rows] = self._penalise(scores[rows], [draws[r] for r in penalised], own_slots)
        if masked:
            self._mask(scores, masked, draws)
        ids = scores.argmax(1)
        if random:
            chosen = self._upload(random)
            ids[chosen] = self._draw(scores[chosen], [draws[row] for row in random])
        if penalised:
            self._seen[own_slots, ids[rows]] += 2

        logprobs = None
        if wanted := [d.logprobs for d in draws if d.logprobs is not None]:
            everything = logits.log_softmax(1)
            top = everything.topk(min(max(wanted), logits.shape[1]))
            logprobs = everything.gather(1, ids[:, None])[:, 0], top.values, top.indices
        return Samples(ids, logits.sum(1), logprobs)

    def _add_bias(self, scores: Tensor, draws: Sequence[Draw]) -> None:
        biases = {row: bias for row, d in enumerate(draws) if (bias := d.sampling.logit_bias)}
        places = np.concatenate([row * scores.shape[1] + bias.ids for row, bias in biases.items()])
        values = np.concatenate([bias.values for bias in biases.values()])
        scores.view(-1).index_add_(0, self._upload(places), self._upload(values))

    def _mask(self, scores: Tensor, rows: list[int], draws: Sequence[Draw]) -> None:
        """The masks cross to the device as bits."""
        width = -(-scores.shape[1] // 8)
        joined = bytearray().join((draws[r].mask or b"")[:width].ljust(width, b"\0") for r in rows)
        packed = self._upload(np.frombuffer(joined, np.uint8)).view(-1, width, 1)
        barred = (packed & self._bits).flatten(1)[:, : scores.shape[1]] == 0
        chosen = self._upload(rows)
        scores.index_copy_(0, chosen, scores[chosen].masked_fill_(barred, -torch.inf))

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

    def _draw(self, scores: Tensor, draws: list[Draw]) -> Tensor:
        temperature, top_p, min_p = self._columns(draws, "temperature", "top_p", "min_p")
        scores = (scores - scores.amax(1, keepdim=True)) / temperature
        floor = min_p.log()  # the best token is now at 0
        if any(d.sampling.top_k or d.sampling.top_p < 1 for d in draws):
            vocabulary = scores.shape[1]
            limits = [min(d.sampling.top_k or vocabulary, vocabulary) for d in draws]
            ranked = scores.topk(max(limits)).values
            within = torch.arange(max(limits), device=self._device) < self._upload(limits)[:, None]
            shares = ranked.masked_fill(~within, -torch.inf).softmax(1)
            within &= (shares.cumsum(1) - shares < top_p) | (top_p >= 1)
            last = (within.sum(1, keepdim=True) - 1).clamp_min(0)
            floor = torch.maximum(floor, ranked.gather(1, last))
        keys = self._upload(
            np.array([(d.sampling.seed, d.number) for d in draws], np.uint64).view("i8")
        )
        ids = torch.arange(scores.shape[1], device=self._device)
        noisy = scores + gumbel_noise(keys[:, :1], keys[:, 1:], ids)
        return noisy.masked_fill_(scores < floor, -torch.inf).argmax(1)

    def _columns(self, draws: list[Draw], *names: str) -> tuple[Tensor, ...]:
        """A [rows, 1] tensor for each named sampling parameter."""
        values = [[getattr(d.sampling, name) for name in names] for d in draws]
        return self._upload(np.array(values, np.float32)).split(1, dim=1)

    def _upload(self, values: Sequence[int] | np.ndarray) -> Tensor:
        host = torch.as_tensor(values)
        if self._device.type == "cpu":
            return host
        return host.pin_memory().to(self._device, non_blocking=True)
