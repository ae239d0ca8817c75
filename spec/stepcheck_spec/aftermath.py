"""What can still be judged in a run that goes on past a violation.

A run is charged to the first rule that it breaks. If that failure is a known one, stopping there
would shield every bug behind it, so the suite plays the run again and looks past it. But an engine
that has lost blocks will also starve its requests, and to blame it for that would be to report one
bug twice. These tables say which violations are to be expected after another. Each name is a rule,
or `rule/clause`.
"""

from collections.abc import Collection

from stepcheck_spec.rules.base import Violation

_FINAL = frozenset(
    {"progress", "no-crash", "dp-lockstep", "reclaim/last-request", "pause/completes"}
)
"""After these the engine does not go on."""

_DELAYS = frozenset(
    {
        *("continuous-admission", "exclusion-reason", "pause/drains"),
        *("fcfs", "priority-order", "decode-first", "work-conserving", "bounded-wait"),
        *("prefix-reuse", "no-lost-hit", "no-skipped-request"),
    }
)
"""A request is kept waiting. Which of these notices that first depends on what else is going on."""
_STARVATION = _DELAYS | {"progress", "refusal", "reclaim/last-request", "pause/completes"}
"""These take it that the engine has all its blocks and seats."""

_OF_ROWS = ("no-needless-row", "no-stale-drafts", "no-lost-hit", "true-counters")
"""These take it that the engine and the checker agree on each request's tokens."""

_AFTER_EFFECTS = {
    "batch-shape": frozenset(
        {"batch-shape", "cache-capacity", "kv-integrity", "output", *_OF_ROWS}
    ),
    "cache-capacity": frozenset({"cache-capacity", "kv-integrity"}),
    "kv-integrity": frozenset({"kv-integrity", "no-lost-hit"}),
    "reclaim": _STARVATION,
    "dp-step-type": frozenset({"dp-step-type"}),
    "output": frozenset({"output", "batch-shape", "refusal", "progress", "reclaim", *_OF_ROWS}),
    "pause": frozenset({"pause"}),
}


def is_final(violation: Violation) -> bool:
    return is_among(violation, _FINAL)


def after_effects(violation: Violation) -> frozenset[str]:
    """What can no longer be held against the engine, once it has done this."""
    return _AFTER_EFFECTS.get(violation.rule, frozenset())


def is_among(violation: Violation, names: Collection[str]) -> bool:
    return violation.rule in names or violation.code in names


def explains(known: Violation, other: Violation) -> bool:
    """Whether two violations of one run are one defect, in whichever order they were seen.

    A leak or a stall is seen `patience` steps after it began, and so perhaps after its effects.
    """
    if known.code == "reclaim/blocks":
        return is_among(other, _STARVATION)
    return is_among(known, _STARVATION) and is_among(other, _DELAYS)
