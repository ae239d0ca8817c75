"""Which broken rules a short script can assert, and why it cannot assert the others."""

from enum import StrEnum

from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario


class Fact(StrEnum):
    """What a script asserts. The template has a check under each of these names."""

    ANSWER = "answer"
    BUDGET = "budget"
    CRASH = "crash"
    EMPTY = "empty"
    ENDS = "ends"
    FREED = "freed"
    HIT = "hit"
    KV = "kv"
    MODEL_LENGTH = "model-length"
    SEATS = "seats"
    WHOLE_PROMPT = "whole-prompt"


IN_WORDS = {
    Fact.ANSWER: "each request gets the model's tokens up to its stop, and no others.",
    Fact.BUDGET: "no batch exceeds max_num_batched_tokens.",
    Fact.CRASH: "the engine core does not raise.",
    Fact.EMPTY: "each scheduled request has at least one token that is no draft.",
    Fact.ENDS: "each request that vLLM accepts comes to its end.",
    Fact.FREED: "all blocks are free once all requests have ended.",
    Fact.HIT: "a prompt whose start is cached gets that from the cache.",
    Fact.KV: "a request attends only to the KV of its own tokens.",
    Fact.MODEL_LENGTH: "no request is scheduled past max_model_len.",
    Fact.SEATS: "no batch exceeds max_num_seqs.",
    Fact.WHOLE_PROMPT: "without chunked prefill, no prompt is split.",
}

BY_CLAUSE = {
    "batch-shape/empty": Fact.EMPTY,
    "batch-shape/model-length": Fact.MODEL_LENGTH,
    "batch-shape/whole-prompt": Fact.WHOLE_PROMPT,
    "token-budget/budget": Fact.BUDGET,
    "request-limit/limit": Fact.SEATS,
    "kv-integrity/unwritten": Fact.KV,
    "kv-integrity/foreign": Fact.KV,
    "kv-integrity/clash": Fact.KV,
    "reclaim/blocks": Fact.FREED,
    "reclaim/last-request": Fact.ENDS,
    "output/sampled": Fact.ANSWER,
    "output/overrun": Fact.ANSWER,
    "refusal/cut-short": Fact.ANSWER,
    "progress/stall": Fact.ENDS,
    "progress/livelock": Fact.ENDS,
    "no-crash/raises": Fact.CRASH,
    "prefix-reuse/hit": Fact.HIT,
}


def unplayable(scenario: Scenario) -> str | None:
    """What the scenario has that a script does not play."""
    config = scenario.config
    needs = {
        "a KV connector": config.moves_kv,
        "several data-parallel ranks": config.ranks > 1,
        "a pause": scenario.pauses,
        "a soak": scenario.soak,
    }
    return next((f"it needs {what}" for what in needs if needs[what]), None)


def unassertable(scenario: Scenario, violation: Violation) -> str | None:
    fact, caches = BY_CLAUSE.get(violation.code), scenario.config.caches
    if fact is None:
        return f"it breaks {violation.code}, for which there is no short check"
    if fact is Fact.KV and any(cache.kind is CacheKind.STATE for cache in caches):
        return (
            f"it breaks {violation.code} with a recurrent state. Which states a batch reads and "
            "writes is decided in GPU kernels, so a script could assert only its own copy of them"
        )
    if fact is Fact.KV and caches:
        return f"it breaks {violation.code}, which a script follows only in one plain cache"
    if fact is Fact.CRASH and violation.call != "step":
        return f"it crashes in {violation.call}(), and a script watches only the steps"
    if fact is Fact.CRASH and violation.place.startswith("PlanError"):
        return "it is the worker that refuses the plan, and a script has no such worker"
    return None
