"""Rotary frequencies: plain, linear, YaRN and Llama 3's."""

import math

import torch
from torch import Tensor

from disagg.models.fields import Fields
from disagg_kernels.rope import Rotation


def rope_settings(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


class Rope:
    """The rotation of `width` channels, which the config may give as this `fraction` of a head."""

    def __init__(
        self,
        config: Fields,
        width: int,
        device: torch.device,
        *,
        pairs: bool,
        fraction: float = 1.0,
    ) -> None:
        rope = rope_settings(config)
        outer_theta = config.number("rope_theta", 10000.0, above=1)
        theta = rope.number("rope_theta", outer_theta, above=1)
        frequencies = 1.0 / theta ** (torch.arange(0, width, 2).float() / width)
        self._amplitude = 1.0
        self.mla_gain = 1.0  # MLA multiplies its softmax scale by this

        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "linear":
            frequencies /= rope.number("factor", above=0)
        elif kind == "llama3":
            frequencies = _blend(frequencies, rope, _llama3_kept(frequencies, rope))
        elif kind == "yarn":
            frequencies = _blend(frequencies, rope, _yarn_kept(width, theta, rope, config))
            self._amplitude, self.mla_gain = _yarn_gains(rope)
        elif kind != "default":
            raise rope.error("rope_type" if rope.get("rope_type") else "type", "is not implemented")
        rope.only("partial_rotary_factor", fraction)
        rope.refuse_unread()
        self._frequencies, self._pairs = frequencies.to(device), pairs

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._amplitude != 1:  # two launches that most models can do without
            cos, sin = cos * self._amplitude, sin * self._amplitude
        return Rotation(cos, sin, self._pairs)


def _blend(frequencies: Tensor, rope: Fields, kept: Tensor) -> Tensor:
    """Fast channels keep their frequency (kept = 1); slow ones are stretched by the factor."""
    kept = kept.clamp(0, 1)
    return frequencies / rope.number("factor", above=0) * (1 - kept) + frequencies * kept


def _llama3_kept(frequencies: Tensor, rope: Fields) -> Tensor:
    turns = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return (turns - low) / (high - low)


def _yarn_kept(width: int, theta: float, rope: Fields, config: Fields) -> Tensor:
    trained = rope.count(
        "original_max_position_embeddings", config.count("max_position_embeddings")
    )

    def channel_making(turns: float) -> float:
        return width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low = channel_making(rope.number("beta_fast", 32, above=0))
    high = channel_making(rope.number("beta_slow", 1, above=0))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return 1 - (torch.arange(width // 2) - low) / (high - low or 0.001)


def _yarn_gains(rope: Fields) -> tuple[float, float]:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope.number("factor"), 1))

    rotated, everywhere = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    amplitude = gain(rotated) / gain(everywhere) if rotated and everywhere else gain(1)
    return rope.number("attention_factor", amplitude), gain(everywhere) ** 2
