"""The defects of vLLM's scheduler. docs/reference/findings.md traces each to its cause."""

from stepcheck_adapters.defects import defect, outgrows_the_pool
from stepcheck_spec.scenario import Scenario


def _preempts_by_priority_with_a_cache(scenario: Scenario) -> bool:
    return scenario.config.priority and scenario.config.prefix_cache and outgrows_the_pool(scenario)


def _threshold_cuts_padding(scenario: Scenario) -> bool:
    config = scenario.config
    return bool(0 < config.options.get("long_prefill_token_threshold", 0) <= config.draft_tokens)


def _padding_exceeds_the_budget(scenario: Scenario) -> bool:
    return scenario.config.max_batch_tokens <= scenario.config.draft_tokens


def _drafts_in_flight(scenario: Scenario) -> bool:
    return scenario.config.overlap > 0 and scenario.config.draft_tokens > 0


def _second_eos_in_process(scenario: Scenario) -> bool:
    config = scenario.config
    return len(config.stop_tokens) > 1 and not config.options.get("multiprocessing", True)


KNOWN = (
    defect(
        "vllm-0.35.0-unwritten-prefix-hit",
        "kv-integrity",
        "a chunk that is preempted in the step that scheduled it stays in the prefix cache",
        _preempts_by_priority_with_a_cache,
        matching="read position",
    ),
    defect(
        "vllm-0.35.0-draft-padding-assertion",
        "no-crash",
        "the long-prefill threshold cuts a row that was padded with drafts",
        _threshold_cuts_padding,
        matching=r"assert num_new_tokens == 1 \+ self\.num_spec_tokens",
    ),
    defect(
        "vllm-0.35.0-draft-padding-stall",
        "progress",
        "a row that is padded with drafts exceeds the whole budget",
        _padding_exceeds_the_budget,
        matching="without a row or an output",
    ),
    defect(
        "vllm-0.35.0-second-eos-ignored",
        "output",
        "without multiprocessing, only the first of a model's end-of-sequence tokens stops it",
        _second_eos_in_process,
    ),
    defect(
        "vllm-0.27.1-draft-padding-cut",
        "batch-shape",
        "the long-prefill threshold cuts the token from a row that was padded with drafts",
        _threshold_cuts_padding,
        matching="has no token but drafts",
    ),
    defect(
        "vllm-0.27.1-negative-token-count",
        "batch-shape",
        "a row that is padded up to max_model_len is followed by one of -1 tokens",
        _drafts_in_flight,
        matching=r"has no token\.",
    ),
)
