"""Which configs SGLang accepts, and how to say one in its terms."""

from typing import Any
from unittest.mock import patch

from attrs import evolve
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.server_args import ServerArgs

from stepcheck_adapters.sglang import caches, media
from stepcheck_spec.records import Config, Request, Scalar

OTHER_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "ignore_eos": (True, False),
    "retract_on_reset": (False, True),
    "clip_max_new_tokens_estimation": (4096, 1, 4),
}
"""How the adapter calls SGLang."""

_SERVER_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "schedule_policy": ("fcfs", "lpm", "lof", "shortest-prefill-first", "dfs-weight", "hrrn"),
    "schedule_conservativeness": (1.0, 0.3, 0.0),
    "enable_mixed_chunk": (False, True),
    "prefill_max_requests": (None, 1, 2),
    "prefill_decode_interval": (0, 1, 3),
    "priority_scheduling_preemption_threshold": (10, 0),
    "disable_priority_preemption": (False, True),
    "retraction_policy": ("length", "priority"),
    "radix_eviction_policy": ("lru", "lfu"),
    "stream_interval": (1, 3),
    "enable_prefill_delayer": (False, True),
    "prefill_delayer_max_delay_passes": (30, 2),
}
OPTIONS = OTHER_OPTIONS | _SERVER_OPTIONS | caches.OPTIONS | media.OPTIONS
_NO_FIELDS = {*OTHER_OPTIONS, *caches.OPTIONS, *media.OPTIONS} - {*caches.SERVER_OPTIONS}
"""Every other option is a field of `ServerArgs`."""

PROMPT_MARGIN = 6
"""A prompt must be this much shorter than both the context and the pool."""


def fit(config: Config) -> Config:
    """Meet SGLang's start-up checks, and say the token budget in the limits that it has."""
    config = caches.divide_the_pool(config)
    page, least = config.block_size, PROMPT_MARGIN + 1
    budget, max_model_len = config.max_batch_tokens, max(config.max_model_len, least)
    if config.chunked_prefill:
        budget = max(page, budget - budget % page)
    else:  # The first prompt of a batch may be of any length.
        budget = max(budget, least)
        max_model_len = min(max_model_len, budget)
    num_blocks = max(config.num_blocks, -(-least // page))
    # The seats are all that bounds a decode. SGLang itself lowers them to half the pool.
    seats = min(config.max_batch_requests, budget, num_blocks * page // 2)
    config = evolve(
        config,
        max_batch_tokens=budget,
        max_batch_requests=seats,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        encoder_budget=0,
        encoder_cache=0,
        whole_items=False,
        overlap=min(config.overlap, 1),
        options={
            name: value for name, value in config.options.items() if _accepts(config, name, value)
        },
    )
    return caches.fit_caches(config)


def _accepts(config: Config, option: str, value: Scalar) -> bool:
    match option, value:
        case "schedule_policy", "dfs-weight" | "hrrn":
            return not config.priority
        case "schedule_policy", "shortest-prefill-first":
            return config.prefix_cache
        case "retraction_policy", "priority":
            return config.priority
        case "enable_prefill_delayer", True:
            return config.overlap > 0
    return True


def largest_request(config: Config) -> int:
    """SGLang keeps the prompt's margin. Of the pool it keeps a page and a token, and rounds up."""
    pool = config.num_blocks * config.block_size
    longest_prompt = min(config.max_model_len, pool) - PROMPT_MARGIN
    room = min(pool - 2 * config.block_size, caches.window_room(config))
    return max(0, min(longest_prompt + 1, room))


def ignores_eos(request: Request, config: Config) -> bool:
    """SGLang plans differently for a request that says it will not stop early."""
    return request.stop_token is None and bool(config.options.get("ignore_eos", True))


def server_args(config: Config) -> ServerArgs:
    """Arguments that have passed SGLang's own validation. It divides some among the ranks."""
    options: dict[str, Any] = {
        name: value for name, value in config.options.items() if name not in _NO_FIELDS
    }
    chunk = config.max_batch_tokens * config.ranks if config.chunked_prefill else -1
    arguments = ServerArgs(
        device="cpu",
        attention_backend="torch_native",
        grammar_backend="none",
        skip_tokenizer_init=True,
        random_seed=0,
        context_length=config.max_model_len,
        page_size=config.block_size,
        max_total_tokens=config.num_blocks * config.block_size,
        max_running_requests=config.max_batch_requests * config.ranks,
        max_prefill_tokens=config.max_batch_tokens,
        chunked_prefill_size=chunk,
        disable_radix_cache=not config.prefix_cache,
        disable_overlap_schedule=not config.overlap,
        enable_priority_scheduling=config.priority,
        schedule_low_priority_values_first=config.priority,
        tp_size=config.ranks,
        attn_dp_size=config.ranks,
        **caches.arguments(config),
        **options,
    )
    # Only a GPU has the kernels that take checkpoints, and none of them is run here.
    with patch.object(mamba_hook, "_platform_supports_mamba_cache_extra_buffer", lambda: True):
        arguments.resolve_once()
        arguments.check_server_args()
    return arguments
