"""Sampling, against a sort and noise in float64."""

import numpy as np
import pytest

from tests.kernels.support import torch

# isort: split
from stepcheck_kernels import noise, twins


def keys_for(lines):
    return torch.randint(-(2**31), 2**31, (lines, 2), dtype=torch.int32)


def draw(logits, key, temperature, top_p):
    scores = logits.double().numpy() / temperature
    ranked = np.argsort(-scores, kind="stable")
    weights = np.exp(scores[ranked] - scores.max())
    nucleus = ranked[weights.cumsum() - weights <= top_p * weights.sum()].astype(np.uint32)
    low, high = key.numpy().view(np.uint32)
    bits = (nucleus ^ low) * np.uint32(noise.FIRST)
    bits = ((bits ^ bits >> 16) + high) * np.uint32(noise.SECOND)
    bits = (bits ^ bits >> 15) * np.uint32(noise.THIRD)
    gumbel = -np.log(-np.log1p(-((bits >> 1) + 0.5) * noise.STEP))
    return nucleus[(scores[nucleus] + gumbel).argmax()]


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "temperature", "top_p"),
    [
        (5000, torch.float32, 1, 1),
        (5000, torch.bfloat16, 0.7, 0.4),
        (37, torch.float16, 3, 0.2),
    ],
)
def test_a_draw_is_the_best_noisy_score_in_the_nucleus(
    backend, vocab_size, dtype, temperature, top_p
):
    kernels, device = backend
    torch.manual_seed(0)
    logits, keys = torch.randn(6, vocab_size).to(dtype), keys_for(6)
    logits[0], logits[1, ::2] = 1, -torch.inf
    tokens = kernels.sample(logits.to(device), keys.to(device), temperature, top_p)
    expected = [draw(*line, temperature, top_p) for line in zip(logits, keys, strict=True)]
    assert tokens.tolist() == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("drawn", [False, True])
def test_a_tie_goes_to_the_first_and_a_broken_line_to_no_token(backend, drawn):
    kernels, device = backend
    torch.manual_seed(0)
    logits = torch.randn(4, 4200)
    logits[0, [4100, 77, 4173]] = 9
    logits[1, 4150], logits[2, 3], logits[3] = torch.nan, torch.inf, -torch.inf
    keys = keys_for(4).to(device) if drawn else None
    assert kernels.sample(logits.to(device), keys, top_p=1e-6).tolist() == [77, -1, -1, -1]


def test_the_noise_favours_no_token():
    torch.manual_seed(0)
    lines, vocab_size = 20_000, 256
    counts = twins.sample(torch.zeros(lines, vocab_size), keys_for(lines), 1, 1).bincount()
    mean = lines / vocab_size
    chi_squared = ((counts - mean) ** 2 / mean).sum()
    assert abs(chi_squared - vocab_size) < 4 * (2 * vocab_size) ** 0.5
