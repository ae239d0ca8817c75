"""Ragged lengths for the executor's benchmarks, drawn from the distribution of a real trace.

The percentiles are those of the 19,366 requests of Azure's conversation trace (Patel et al.,
"Splitwise", ISCA 2024; CC-BY-4.0), so no file is needed. Prompts and outputs are drawn apart.
"""

import numpy as np

PERCENTILES = 0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100
PROMPTS = 2, 181, 207, 387, 403, 703, 1020, 1071, 1130, 1315, 2735, 4083, 4142, 14_050
OUTPUTS = 7, 41, 54, 77, 91, 103, 129, 177, 384, 400, 424, 451, 601, 1000


def requests(count: int) -> list[tuple[int, int]]:
    """Prompt and output lengths, at evenly spaced percentiles in a seeded order."""
    order, spaced = np.random.default_rng(0), (np.arange(count) + 0.5) * 100 / count
    prompts, outputs = (
        np.interp(order.permutation(spaced), PERCENTILES, lengths).astype(int).tolist()
        for lengths in (PROMPTS, OUTPUTS)
    )
    return list(zip(prompts, outputs, strict=True))


def decodes(count: int) -> list[tuple[int, int]]:
    """Rows, as a query length and a context length, of requests that are half way through."""
    return [(1, prompt + output // 2) for prompt, output in requests(count)]


def prefills(tokens: int) -> list[tuple[int, int]]:
    """Rows of prompts that fill a budget. The last is cut short."""
    rows = []
    for prompt, _ in requests(tokens):
        if length := min(prompt, tokens):
            rows.append((length, length))
            tokens -= length
    return rows
