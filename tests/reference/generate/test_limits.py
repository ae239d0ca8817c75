"""The defaults for each device, on memory that is only described."""

import pytest
from attrs import evolve

torch = pytest.importorskip("torch")

from stepcheck_reference.torch.limits import GIB, Limits, Memory, Sizing  # noqa: E402
from stepcheck_reference.torch.llm import FitError  # noqa: E402
from stepcheck_reference.torch.loading import TINY  # noqa: E402
from stepcheck_spec.engine import Engine  # noqa: E402

EIGHT_BILLION = evolve(
    TINY,
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
)
BLOCK_BYTES = 2**21
H100, SMALL, CPU = (
    Memory(True, 63 * GIB, 79 * GIB),
    Memory(True, 8 * GIB, 24 * GIB),
    Memory(False, 64 * GIB, 64 * GIB),
)


def sizing(memory, **limits):
    return Sizing(EIGHT_BILLION, torch.bfloat16, Limits(**limits), memory)


@pytest.mark.parametrize(
    ("memory", "defaults"), [(H100, (8192, 256, 1)), (SMALL, (2048, 128, 1)), (CPU, (512, 64, 0))]
)
def test_the_device_chooses_what_the_user_does_not(memory, defaults):
    config = sizing(memory).config([100])
    assert (config.max_batch_tokens, config.max_batch_requests, config.overlap) == defaults
    config = sizing(memory, max_batch_tokens=9, max_batch_requests=3, overlap=0).config([100])
    assert (config.max_batch_tokens, config.max_batch_requests, config.overlap) == (9, 3, 0)


def test_a_gpus_pool_takes_most_of_the_memory_and_leaves_more_for_larger_steps():
    def left(**limits):
        return H100.free - sizing(H100, **limits).config([100]).num_blocks * BLOCK_BYTES

    assert 5 * GIB < left() < 8 * GIB
    assert left(max_batch_tokens=32_768) > left() + 3 * GIB
    assert left(draft_tokens=7) > left() + 2 * GIB


def test_a_config_lasts_until_a_call_needs_a_larger_pool():
    first = sizing(CPU).config([100])
    assert sizing(CPU).config([1000] * 30, first) == first
    larger = sizing(CPU).config([1000] * 60, first)
    assert larger.num_blocks * 16 >= 60_000
    assert sizing(CPU).config([100], larger) == larger
    assert sizing(CPU).config([100_000] * 60, first).num_blocks * BLOCK_BYTES == CPU.free // 2
    assert sizing(H100).config([100]) == sizing(H100).config([100_000] * 999)


def test_window_layers_take_less_memory_than_full_ones():
    def config(windows, **changes):
        model = evolve(EIGHT_BILLION, windows=windows, **changes)
        own = Sizing(model, torch.bfloat16, Limits(max_batch_requests=32), H100)
        config = own.config([100])
        assert own.pool_bytes(config.num_blocks) <= H100.free - own.headroom()
        return config

    mixed = config((1024, 1024, 1024, None) * 8)
    assert [cache.span for cache in mixed.caches] == [None, 1024]
    assert mixed.num_blocks > 2 * config(()).num_blocks
    assert Engine.largest_request(mixed) == EIGHT_BILLION.max_position_embeddings
    assert [cache.span for cache in config((1024,) * 32).caches] == [1024]
    assert not config((1024,) * 32, repetition_penalty=1.1).caches


def test_a_prompt_that_no_pool_could_hold_is_refused():
    with pytest.raises(FitError, match=r"takes 12\.2 GiB, and there are 8\.0"):
        sizing(SMALL).config([100_000])
