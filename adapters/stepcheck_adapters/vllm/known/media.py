"""The defects that need media."""

from collections.abc import Callable

from stepcheck_adapters.defects import defect
from stepcheck_adapters.patches import Patch, patching
from stepcheck_adapters.vllm.known.common import SCHEDULE, SCHEDULER, SINCE, STALLED
from stepcheck_spec.engine import Engine
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config, Request
from stepcheck_spec.scenario import Scenario

Test = Callable[[Config, Request], bool]


def _is_over_the_budget(config: Config, request: Request) -> bool:
    sizes = {item.id: item.size for item in request.media}.values()
    at_once = max(sizes, default=0) if config.chunked_prefill else sum(sizes)
    return 0 < config.encoder_budget < at_once


def _is_too_long_to_stay_whole(config: Config, request: Request) -> bool:
    return config.whole_items and any(i.length > config.max_batch_tokens for i in request.media)


def _some(test: Test) -> Callable[[Scenario], bool]:
    return lambda scenario: any(test(scenario.config, each) for each in scenario.requests)


def _refusing(test: Test) -> type[Engine]:
    class Cure(Engine):
        def refuses(self, request: Request) -> bool:
            return test(self.config, request) or super().refuses(request)  # type: ignore[misc]

    return Cure


def _whole_items_under_a_threshold(scenario: Scenario) -> bool:
    config = scenario.config
    return config.whole_items and bool(config.options.get("long_prefill_token_threshold"))


_no_threshold_with_whole_items = patching(
    Patch(
        SCHEDULE,
        "num_eligible_reqs > 1",
        "num_eligible_reqs > 1 and not self.scheduler_config.disable_chunked_mm_input",
    )
)
_no_split_within_an_item = patching(
    Patch(
        f"{SCHEDULER}._mamba_block_aligned_split",
        "return max(end - start, 0)",
        "return num_new_tokens if self.scheduler_config.disable_chunked_mm_input and any("
        "f.mm_position.offset <= start < f.mm_position.offset + f.mm_position.length "
        "for f in request.mm_features) else max(end - start, 0)",
    )
)
_stops_at_the_item = patching(
    Patch(
        f"{SCHEDULER}._try_schedule_encoder_inputs",
        "(num_computed_tokens + shift_computed_tokens)",
        "num_computed_tokens",
    )
)
_lets_the_state_split_it = patching(
    Patch(
        SCHEDULE,
        "and num_new_tokens > 0\n",
        "and num_new_tokens > 0 and not self.need_mamba_block_aligned_split\n",
    )
)

KNOWN = (
    Known(
        "progress",
        "without chunked prefill, a prompt with an item is split for a state, and then turned away",
        defect("vllm-0.35.0-unchunked-item-state-stall"),
        lambda scenario: bool(scenario.config.caches) and not scenario.config.chunked_prefill,
        cure=_lets_the_state_split_it,
        releases=SINCE,
    ),
    Known(
        "progress",
        "with a drafter, a chunk stops one token before an item that must stay whole",
        defect("vllm-0.35.0-whole-item-drafter-stall"),
        lambda scenario: scenario.config.whole_items and scenario.config.draft_tokens > 0,
        cure=_stops_at_the_item,
        releases=SINCE,
    ),
    Known(
        "progress",
        "an item that must stay whole is longer than the long-prefill threshold",
        defect("vllm-0.35.0-whole-item-threshold-stall"),
        _whole_items_under_a_threshold,
        cure=_no_threshold_with_whole_items,
        releases=SINCE,
    ),
    Known(
        "progress",
        "a chunk must stop at a state's block, and may not stop within the item that spans it",
        defect("vllm-0.35.0-state-edge-in-item-stall"),
        lambda scenario: scenario.config.whole_items and bool(scenario.config.caches),
        cure=_no_split_within_an_item,
        releases=SINCE,
    ),
    Known(
        "progress",
        "the front end compares items with the encoder's cache, and not with its budget",
        defect("vllm-0.35.0-item-over-budget-stall"),
        _some(_is_over_the_budget),
        matching=STALLED,
        cure=_refusing(_is_over_the_budget),
        releases=SINCE,
    ),
    Known(
        "progress",
        "the checks count an item's embeddings, and one that stays whole needs its whole length",
        defect("vllm-0.35.0-item-gaps-stall"),
        _some(_is_too_long_to_stay_whole),
        matching=STALLED,
        cure=_refusing(_is_too_long_to_stay_whole),
        releases=SINCE,
    ),
)
