import pytest

torch = pytest.importorskip("torch")

from stepcheck_kernels import (  # noqa: E402
    RaggedBatch,
    activate,
    add_and_norm,
    copy_blocks,
    paged_attention,
    rotate_and_write,
    sample,
    write_kv,
)

CACHE = torch.zeros(8, 2, 4)
BATCH = RaggedBatch.build([1], [1], [[0]], 4)
TOKEN = torch.zeros(1, 2, 4)
REFUSALS = {
    "3 queries in a context of 2": lambda: RaggedBatch.build([3], [2], [[0]], 4),
    "needs 2 blocks": lambda: RaggedBatch.build([1], [5], [[0]], 4),
    "do not fit": lambda: paged_attention(torch.zeros(1, 3, 4), CACHE, CACHE, BATCH),
    "float16 beside": lambda: paged_attention(TOKEN.half(), CACHE, CACHE, BATCH),
    "one shape": lambda: paged_attention(TOKEN, CACHE, CACHE[:4], BATCH),
    "caches must be contiguous": lambda: paged_attention(TOKEN, CACHE[::2], CACHE[::2], BATCH),
    "expected": lambda: write_kv(CACHE, CACHE, TOKEN, TOKEN, torch.tensor([0, 1])),
    "cache must be contiguous": lambda: copy_blocks(CACHE[::2], torch.tensor([[0, 1]]), 1),
    "1 position or more": lambda: RaggedBatch.build([1], [1], [[0]], 4, window=0),
    "scale must be above 0": lambda: paged_attention(TOKEN, CACHE, CACHE, BATCH, 0.0),
    "heads of": lambda: rotate_and_write(CACHE, CACHE, TOKEN, TOKEN, torch.tensor([0])),
    "update must be": lambda: add_and_norm(TOKEN[0], TOKEN[0].T, torch.ones(4), 0.1),
    "not 'relu'": lambda: activate(TOKEN[0], "relu"),
    "keys must be": lambda: sample(TOKEN[0], torch.zeros(1, 2).int()),
    "temperature of 0": lambda: sample(TOKEN[0], temperature=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
