"""The reference continuous-batching scheduler. Start reading at `Scheduler.step`."""

from stepcheck_reference.order import by_priority, first_come, shortest_prompt
from stepcheck_reference.plan import Plan
from stepcheck_reference.policies import Mixed, Phased, Policy, Static
from stepcheck_reference.scheduler import Scheduler
from stepcheck_reference.votes import Collective, Quorum, agree_on_kind, vote

__all__ = [
    "Collective",
    "Mixed",
    "Phased",
    "Plan",
    "Policy",
    "Quorum",
    "Scheduler",
    "Static",
    "agree_on_kind",
    "by_priority",
    "first_come",
    "shortest_prompt",
    "vote",
]
