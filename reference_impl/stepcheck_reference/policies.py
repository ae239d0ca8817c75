"""What a step's budget is spent on: the trade between latency and throughput."""

from typing import Protocol

from attrs import define, field
from attrs.validators import ge, le

from stepcheck_reference.plan import Plan
from stepcheck_reference.state import RequestState
from stepcheck_reference.votes import Collective, Quorum, agree_on_kind, vote
from stepcheck_spec.records import Exclusion, Kind, Reason

STEP_TYPE = Exclusion(Reason.STEP_TYPE)
BATCH_CLOSED = Exclusion("batch-closed")


class Policy(Protocol):
    """It may keep state, so each rank needs its own."""

    def select(self, plan: Plan, group: Collective) -> Kind:
        """Fill the plan, and name the step's kind. Every rank must enter the same votes."""


class Mixed:
    """Decodes first, so that no stream stutters. Prefills take the rest of the budget."""

    def select(self, plan: Plan, group: Collective) -> Kind:
        plan.decode()
        plan.continue_prefills()
        plan.admit()
        return agree_on_kind(group, plan.has_prefill, plan.has_decode)


@define
class Phased:
    """The whole group prefills or the whole group decodes, as in DeepInfer's NORMAL mode.

    A prefill step stalls every decode, and idles each rank that has no prompt. So the group tries
    one only at attempt points: often if all ranks would use it, seldom if just one would.
    """

    all_interval: int = field(default=70, validator=ge(1))
    any_interval: int = field(default=100, validator=ge(1))
    watermark: float = field(default=0.9, validator=[ge(0.0), le(1.0)])
    """With more than this share of the pool in use, the rest is left for decodes to grow into."""
    decode_steps: int = field(default=0, init=False)
    """Since the last prefill step. It follows from the votes, so it is the same on every rank."""

    def select(self, plan: Plan, group: Collective) -> Kind:
        if self._try_prefill_step(plan, group):
            self.decode_steps = 0
            for state in plan.queues.running:
                if state.decoding:
                    plan.exclude(state, STEP_TYPE)
            return Kind.PREFILL
        self.decode_steps += 1
        plan.decode()
        return Kind.DECODE

    def attempt_point(self, decode_steps: int) -> Quorum | None:
        """Who must want a prefill step after so many decode steps, if one may be tried at all."""
        if decode_steps and decode_steps % self.any_interval == 0:
            return Quorum.ANY
        return Quorum.ALL if decode_steps % self.all_interval == 0 else None

    def _try_prefill_step(self, plan: Plan, group: Collective) -> bool:
        quorum = self.attempt_point(self.decode_steps)
        if not quorum or not vote(group, "wants-prefill", quorum, self._wants_prefill(plan)):
            plan.otherwise = STEP_TYPE
            return False
        too_full = self._above_watermark(plan)
        plan.continue_prefills()
        plan.admit(lambda state: too_full)
        # Wanting is not fitting. Without this second vote, the group could take empty prefill
        # steps for ever, and never run the decodes that would make room.
        return vote(group, "has-prefill", Quorum.ANY, plan.has_prefill)

    def _wants_prefill(self, plan: Plan) -> bool:
        # The watermark must not hold back a prefill that has begun: its own blocks may be the
        # ones above the mark, and only finishing frees them.
        if not all(state.decoding for state in plan.queues.running):
            return True
        if not plan.queues.waiting:
            return False
        too_full = self._above_watermark(plan)
        plan.exclude(plan.queues.waiting[0], too_full)
        return not too_full

    def _above_watermark(self, plan: Plan) -> Exclusion | None:
        used = plan.config.num_blocks - plan.cache.pool.free
        allowed = int(self.watermark * plan.config.num_blocks)
        return Exclusion("watermark", needed=used, available=allowed) if used > allowed else None


@define
class Static:
    """What continuous batching replaced: nobody joins until the whole batch has ended."""

    members: frozenset[str] = field(default=frozenset(), init=False)

    def select(self, plan: Plan, group: Collective) -> Kind:
        if not plan.queues.running:
            first = plan.queues.waiting[: plan.config.max_batch_requests]
            self.members = frozenset(state.request.id for state in first)
        plan.decode()
        plan.continue_prefills()
        plan.admit(self._members_only)
        return agree_on_kind(group, plan.has_prefill, plan.has_decode)

    def _members_only(self, state: RequestState) -> Exclusion | None:
        return None if state.request.id in self.members else BATCH_CLOSED
