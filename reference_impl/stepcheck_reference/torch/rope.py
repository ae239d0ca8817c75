"""Rotary position embeddings: how fast each pair of a head's channels turns with the position.

The variants stretch a model's context by slowing some of the rotations. Their fields have the names
that `config.json` gives them.
"""

import math

import torch
from attrs import field, frozen
from attrs.validators import optional
from torch import Tensor

from stepcheck_reference.torch.validators import count, positive


@frozen
class Rope:
    theta: float = field(default=10_000.0, validator=positive)

    def frequencies(self, head_size: int) -> Tensor:
        return 1.0 / self.theta ** (torch.arange(0, head_size, 2).float() / head_size)

    @property
    def amplitude(self) -> float:
        """By which a rotation also scales queries and keys."""
        return 1.0


@frozen(kw_only=True)
class LinearRope(Rope):
    """Every rotation is slowed by `factor`."""

    factor: float = field(validator=positive)

    def frequencies(self, head_size: int) -> Tensor:
        return super().frequencies(head_size) / self.factor


@frozen(kw_only=True)
class Llama3Rope(Rope):
    """Rotations that turn seldom in the original context are slowed, with a ramp between."""

    factor: float = field(validator=positive)
    low_freq_factor: float = field(validator=positive)
    high_freq_factor: float = field(validator=positive)
    original_max_position_embeddings: int = field(validator=count)

    def frequencies(self, head_size: int) -> Tensor:
        plain = super().frequencies(head_size)
        turns = plain * self.original_max_position_embeddings / math.tau
        ramp = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, ramp.clamp(0, 1))


@frozen(kw_only=True)
class YarnRope(Rope):
    """As in Llama 3, but the ramp is linear in the channel, and attention is made sharper."""

    factor: float = field(validator=positive)
    original_max_position_embeddings: int = field(validator=count)
    beta_fast: float = field(default=32, validator=positive)
    """A pair that turns more often than this in the original context keeps its speed."""
    beta_slow: float = field(default=1, validator=positive)
    """One that turns less often than this is slowed by the whole factor."""
    truncate: bool = True
    """The ramp begins and ends at a whole pair."""
    attention_factor: float | None = field(default=None, validator=optional(positive))
    mscale: float = field(default=0, converter=float)
    mscale_all_dim: float = field(default=0, converter=float)

    def frequencies(self, head_size: int) -> Tensor:
        plain = super().frequencies(head_size)
        first, last = (self._pair(turns, head_size) for turns in (self.beta_fast, self.beta_slow))
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        steepest = 0.001
        ramp = (torch.arange(len(plain)) - first) / (last - first or steepest)
        return torch.lerp(plain, plain / self.factor, ramp.clamp(0, 1))

    @property
    def amplitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        growth = math.log(max(self.factor, 1)) / 10
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _pair(self, turns: float, head_size: int) -> float:
        """Which pair of channels makes so many turns in the original context."""
        slowness = self.original_max_position_embeddings / (turns * math.tau)
        return head_size / 2 * math.log(slowness, self.theta)
