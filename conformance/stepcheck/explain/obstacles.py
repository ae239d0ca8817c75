"""What the events prove about a request that got no row. It is never the engine's motive."""

from collections.abc import Iterator

from stepcheck.explain.records import Lane
from stepcheck.explain.request_state import RequestState
from stepcheck_spec.records import Exclusion, Kind, Reason


def obstacles(
    progress: RequestState, lane: Lane, step: int, single_phase: bool
) -> Iterator[Exclusion]:
    """Each limit that even its smallest possible row would have broken, in every batch that ran."""
    config, request = progress.config, progress.request
    if _in_flight(progress, step):
        yield Exclusion(Reason.IN_FLIGHT)
        return
    from_scratch = progress.latest is None and not (config.prefix_cache or config.moves_kv)
    tokens = len(request.prompt) if from_scratch and not config.chunked_prefill else 1
    if not lane.batches:
        return
    left = config.max_batch_tokens - min(each.tokens for each in lane.batches)
    if tokens > left:
        yield Exclusion(Reason.TOKEN_BUDGET, tokens, max(left, 0))
    if min(each.rows for each in lane.batches) >= config.max_batch_requests:
        yield Exclusion(Reason.REQUEST_LIMIT, 1, 0)
    # The engine's count of free blocks proves nothing: it may have reserved some for this request.
    size = config.block_size
    slots = config.num_blocks * size - min(each.slots for each in lane.batches)
    if from_scratch and tokens > slots and not config.caches:
        yield Exclusion(Reason.CACHE_CAPACITY, -(-tokens // size), max(slots // size, 0))
    if single_phase and _is_of_the_other_kind(progress, lane):
        yield Exclusion(Reason.STEP_TYPE)


def _in_flight(progress: RequestState, step: int) -> bool:
    recent = step - progress.latest_step <= progress.config.overlap
    all_sampled = progress.sampled >= progress.request.max_tokens
    return progress.sampled > progress.reported and (recent or all_sampled)


def _is_of_the_other_kind(progress: RequestState, lane: Lane) -> bool:
    """Only for an engine that never mixes: for any other, a kind merely describes the rows."""
    kinds = {each.kind for each in lane.batches if each.rows}
    to_prefill = len(progress.request.prompt) - progress.lifecycle.furthest
    if to_prefill > 1 and not progress.config.prefix_cache:
        return kinds == {Kind.DECODE}
    return to_prefill <= 0 and not progress.lost and kinds == {Kind.PREFILL}
