"""Sampling in one launch, with no memory beyond the logits. The twin explains the method.

A program makes a few passes over its line: one for the peak, one for each pick, and one to weigh
the tokens ahead of each pick. Noise is a hash, so every pass can work it out again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepcheck_kernels import noise

TILE = 4096
WARPS = 16
REGISTERS = 128
"""For each thread. Left to itself, the assembler takes half as many, and spills."""

FIRST = tl.constexpr(noise.FIRST)
SECOND = tl.constexpr(noise.SECOND)
THIRD = tl.constexpr(noise.THIRD)
STEP = tl.constexpr(noise.STEP)
BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
NO_TOKEN = tl.constexpr(noise.NO_TOKEN)
INFINITY = tl.constexpr(float("inf"))
SERIES_LIMIT = tl.constexpr(2.0**-6)
"""Below this, `1 - u` would round most of `u` away, so its logarithm comes from a series."""


def sample(logits: Tensor, keys: Tensor | None, temperature: float, top_p: float) -> Tensor:
    lines, vocab_size = logits.shape
    tokens = torch.empty(lines, dtype=torch.int32, device=logits.device)
    _sample[(lines,)](
        tokens,
        logits,
        keys,
        1 / temperature,
        top_p,
        VOCAB=vocab_size,
        TILE=min(TILE, triton.next_power_of_2(vocab_size)),
        num_warps=WARPS,
        maxnreg=REGISTERS,
    )
    return tokens


@triton.jit
def _sample(
    tokens: tl.tensor,
    logits: tl.tensor,
    keys: tl.tensor,
    sharpness: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program per line. `sharpness` is the inverse of the temperature."""
    line = tl.program_id(0).to(tl.int64)
    logits += line * VOCAB
    peak, token = _peak(logits, VOCAB, TILE)
    if tl.abs(peak) == INFINITY:
        token = tl.full([], NO_TOKEN, tl.int32)
    elif keys is not None:
        key = keys + 2 * line
        # Every token that may be drawn ranks ahead of a token 0 with this logit.
        lowest = tl.full([], -INFINITY, tl.float32)
        token = _pick(logits, peak, sharpness, key, lowest, 0, VOCAB, TILE)
        if top_p < 1:
            nucleus = top_p * _weigh(logits, peak, sharpness, lowest, 0, VOCAB, TILE)
            drawn = tl.load(logits + token).to(tl.float32)
            while _weigh(logits, peak, sharpness, drawn, token, VOCAB, TILE) > nucleus:
                token = _pick(logits, peak, sharpness, key, drawn, token, VOCAB, TILE)
                drawn = tl.load(logits + token).to(tl.float32)
    tl.store(tokens + line, token)


@triton.jit
def _peak(
    logits: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, with NaN as infinity, and the first token that has it."""
    best, owner = tl.full([TILE], -INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        logit = tl.load(logits + token, token < VOCAB, other=-INFINITY).to(tl.float32)
        logit = tl.where(logit == logit, logit, INFINITY)
        owner, best = tl.where(logit > best, token, owner), tl.maximum(best, logit)
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, owner, VOCAB), 0)


@triton.jit
def _pick(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    key: tl.tensor,
    rival_logit: tl.tensor,
    rival: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The token with the best noisy score, among those that rank ahead of `rival`."""
    low_word, high_word = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    best, owner = tl.full([TILE], -INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        score = _scores_ahead(logits, token, peak, sharpness, rival_logit, rival, VOCAB)
        score += _gumbel(token, low_word, high_word)
        owner, best = tl.where(score > best, token, owner), tl.maximum(best, score)
    return tl.min(tl.where(best == tl.max(best, 0), owner, VOCAB), 0)


@triton.jit
def _weigh(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    rival_logit: tl.tensor,
    rival: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The softmax's numerators, summed over the tokens that rank ahead of `rival`."""
    total = tl.zeros([TILE], tl.float32)
    for first in range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        total += tl.exp(_scores_ahead(logits, token, peak, sharpness, rival_logit, rival, VOCAB))
    return tl.sum(total, 0)


@triton.jit
def _scores_ahead(
    logits: tl.tensor,
    token: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    rival_logit: tl.tensor,
    rival: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    logit = tl.load(logits + token, token < VOCAB, other=-INFINITY).to(tl.float32)
    ahead = (logit > rival_logit) | ((logit == rival_logit) & (token < rival))
    return tl.where(ahead, (logit - peak) * sharpness, -INFINITY)


@triton.jit
def _gumbel(token: tl.tensor, low_word: tl.tensor, high_word: tl.tensor) -> tl.tensor:
    bits = (token.to(tl.uint32) ^ low_word) * FIRST
    bits = ((bits ^ (bits >> 16)) + high_word) * SECOND
    bits = (bits ^ (bits >> 15)) * THIRD
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * STEP, BELOW_ONE)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < SERIES_LIMIT, series, -tl.log(1 - uniform)))
