"""For each rule, the shapes of scenario in which it is hard to keep.

A scenario in which a rule could not have failed says nothing about it. These shapes aim at each
rule in turn. The rule's Hypothesis search draws from them, and so does the guided search, the more
if the rule is seldom exercised. A feature's rule has its shapes in that feature's module, and a
project's own rule in its `strains`.
"""

from collections.abc import Mapping, Sequence
from typing import cast

from stepcheck.features.catalogue import SUPPORT
from stepcheck.scenarios.loads import GROWING, PATIENT, REPEATED, STREAM, TINY
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.catalogue import applicable
from stepcheck_spec.rules.own import own_rules

TIGHT, AMPLE = Room.TIGHT, Room.AMPLE

_APART = {Feature.SOAK, Feature.OFFLOAD, Feature.DISAGGREGATION}
"""These are slow, or rule others out."""

_STRAINS: Mapping[str, Sequence[Shape]] = {
    # More is ready than the budget holds: prompts to split, and decodes that carry drafts.
    "token-budget": (
        Shape(budget=TIGHT, seats=AMPLE),
        Shape(budget=TIGHT, on=[Feature.CHUNKED_PREFILL, Feature.DRAFTS]),
    ),
    # Seats and budget let in more than the pool can hold.
    "cache-capacity": (
        Shape(pool=TIGHT, seats=AMPLE),
        Shape(pool=TIGHT, budget=AMPLE, off=[Feature.PREFIX_CACHE]),
        Shape(load=GROWING),
    ),
    # Requests end in every way and in every state: waiting, mid-prompt, preempted, in flight.
    "reclaim": (
        Shape(pool=TIGHT, on=[Feature.ABORT, Feature.CHUNKED_PREFILL]),
        Shape(on=[Feature.ABORT, Feature.STOP_TOKEN, Feature.OVERLAP]),
        Shape(load=PATIENT, on=[Feature.ABORT]),
    ),
    # Ranks want different things: one has a prompt, one decodes, one has no room.
    "dp-step-type": (
        Shape(on=[Feature.DATA_PARALLEL], off=[Feature.PREFIX_CACHE]),
        Shape(pool=TIGHT, on=[Feature.DATA_PARALLEL]),
    ),
    # With so few requests, some rank is idle while another works.
    "dp-lockstep": (Shape(load=TINY, on=[Feature.DATA_PARALLEL]),),
    # Positions are hardest to get right after a rollback, a preemption or a hit.
    "batch-shape": (
        Shape(on=[Feature.DRAFTS, Feature.OVERLAP]),
        Shape(pool=TIGHT, on=[Feature.PREFIX_CACHE]),
    ),
    # Only the seats hold requests back.
    "request-limit": (
        Shape(seats=TIGHT, budget=AMPLE, pool=AMPLE),
        Shape(seats=TIGHT, on=[Feature.CHUNKED_PREFILL]),
    ),
    # Blocks are shared, evicted and reused, across namespaces and resets.
    "kv-integrity": (
        Shape(pool=TIGHT, on=[Feature.PREFIX_CACHE, Feature.CHUNKED_PREFILL]),
        Shape(on=[Feature.PREFIX_CACHE, Feature.NAMESPACE, Feature.CACHE_RESET]),
    ),
    # The model runs past the end, by a draft or by a batch in flight.
    "output": (
        Shape(on=[Feature.STOP_TOKEN]),
        Shape(on=[Feature.STOP_TOKEN, Feature.DRAFTS, Feature.OVERLAP]),
    ),
    # Requests lie on both sides of the largest that fits.
    "refusal": (Shape(pool=TIGHT, on=[Feature.OVERSIZE]),),
    # Everything is short at once, so requests wait for one another.
    "progress": (Shape(pool=TIGHT, budget=TIGHT),),
    # A request arrives, with room to spare, while another has long to decode.
    "continuous-admission": (
        Shape(
            load=PATIENT,
            budget=AMPLE,
            seats=AMPLE,
            pool=AMPLE,
            off=[Feature.ABORT, Feature.STOP_TOKEN, Feature.DRAFTS],
        ),
    ),
    # One limit binds at a time, so that blaming another can be refuted.
    "exclusion-reason": (
        Shape(budget=TIGHT, pool=AMPLE),
        Shape(seats=TIGHT, pool=AMPLE),
        Shape(seats=TIGHT, budget=TIGHT, pool=AMPLE, on=[Feature.CHUNKED_PREFILL]),
        Shape(pool=TIGHT, seats=AMPLE, budget=AMPLE),
    ),
    # Anything goes, and then everything at once.
    "no-crash": (Shape(), Shape(load=TINY, on=set(Feature) - _APART)),
    # Prompts arrive while others decode.
    "single-phase": (Shape(seats=AMPLE, off=[Feature.PREFIX_CACHE]),),
    # A queue forms, in which a small request could slip past a large one.
    "fcfs": (Shape(seats=TIGHT, off=[Feature.PRIORITY]), Shape(pool=TIGHT)),
    # A queue forms, of mixed urgency.
    "priority-order": (Shape(seats=TIGHT, on=[Feature.PRIORITY]),),
    # Long prompts compete with decodes for the budget.
    "decode-first": (
        Shape(budget=TIGHT, pool=AMPLE, on=[Feature.CHUNKED_PREFILL], off=[Feature.PREFIX_CACHE]),
    ),
    # Nothing but the budget is an excuse to wait.
    "work-conserving": (Shape(seats=AMPLE, pool=AMPLE),),
    # Small requests keep arriving behind a large one, which waits or has been preempted.
    "bounded-wait": (
        Shape(load=STREAM, seats=TIGHT, off=[Feature.DATA_PARALLEL]),
        Shape(load=STREAM, pool=TIGHT, off=[Feature.DATA_PARALLEL, Feature.ABORT]),
    ),
    # Prompts repeat, and nothing has to be evicted.
    "prefix-reuse": (Shape(pool=AMPLE, on=[Feature.PREFIX_CACHE], off=[Feature.CACHE_RESET]),),
    # Prompts repeat or go on from an answer, while blocks are evicted and requests aborted.
    "no-lost-hit": (
        Shape(load=REPEATED, pool=TIGHT, on=[Feature.PREFIX_CACHE], off=[Feature.PRIORITY]),
        Shape(load=REPEATED, on=[Feature.PREFIX_CACHE, Feature.CHUNKED_PREFILL, Feature.ABORT]),
    ),
    # The last token is in flight, perhaps among drafts.
    "no-needless-row": (Shape(on=[Feature.OVERLAP]), Shape(on=[Feature.OVERLAP, Feature.DRAFTS])),
    # One request preempts another in the middle of the running queue.
    "no-skipped-request": (
        Shape(load=GROWING, seats=AMPLE, budget=AMPLE, on=[Feature.PRIORITY]),
        Shape(load=GROWING, seats=AMPLE, budget=AMPLE, on=[Feature.PRIORITY, Feature.OVERLAP]),
        Shape(pool=TIGHT, seats=AMPLE),
    ),
    # Drafts are proposed after part of a prompt, or just before a preemption.
    "no-stale-drafts": (
        Shape(pool=TIGHT, on=[Feature.DRAFTS, Feature.CHUNKED_PREFILL]),
        Shape(load=GROWING, on=[Feature.DRAFTS, Feature.CHUNKED_PREFILL, Feature.OVERLAP]),
    ),
    # There are blocks to spare at the end of the model's length.
    "table-width": (Shape(load=TINY, pool=AMPLE), Shape(load=TINY, on=[Feature.DRAFTS])),
    # A token is in flight at the abort.
    "no-token-after-abort": (Shape(on=[Feature.ABORT, Feature.OVERLAP]),),
    # Requests are looked up, turned away and preempted before they finish.
    "true-counters": (Shape(pool=TIGHT, on=[Feature.PREFIX_CACHE, Feature.DRAFTS]),),
}


def strains_for(profile: Profile) -> dict[str, Sequence[Shape]]:
    """The shapes of each rule that has some, and that an engine with this profile could break."""
    strains = dict(_STRAINS)
    for support in (SUPPORT[feature] for feature in Feature if feature in profile.features):
        strains |= {rule: (*strains.get(rule, ()), *more) for rule, more in support.strains.items()}
    for rule in own_rules(profile):
        if rule.kind and rule.kind.strains:
            strains[rule.id] = cast(Sequence[Shape], rule.kind.strains)
    ids = {rule.id for rule in applicable(profile)}
    return {rule: shapes for rule, shapes in strains.items() if rule in ids}
