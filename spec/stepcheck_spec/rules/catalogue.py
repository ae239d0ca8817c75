"""The catalogue. Within one event, a run is charged to the first rule here that it breaks."""

from stepcheck_spec.features.catalogue import CORE_RULES, POLICY_RULES
from stepcheck_spec.profile import Profile
from stepcheck_spec.rules.base import Rule
from stepcheck_spec.rules.batch import BatchShape, RequestLimit, TokenBudget
from stepcheck_spec.rules.capacity import CacheCapacity
from stepcheck_spec.rules.counters import TrueCounters
from stepcheck_spec.rules.efficiency import DecodeFirst, PrefixReuse, SinglePhase, WorkConserving
from stepcheck_spec.rules.exclusions import ExclusionReason
from stepcheck_spec.rules.fairness import BoundedWait, Fcfs, PriorityOrder
from stepcheck_spec.rules.hits import NoLostHit
from stepcheck_spec.rules.kv import KvIntegrity
from stepcheck_spec.rules.liveness import ContinuousAdmission, NoCrash, Progress
from stepcheck_spec.rules.outputs import NoTokenAfterAbort, Outputs, Refusal
from stepcheck_spec.rules.own import Listed, own_rules
from stepcheck_spec.rules.ranks import DpLockstep, DpStepType
from stepcheck_spec.rules.reclaim import Reclaim
from stepcheck_spec.rules.waste import NoNeedlessRow, NoSkippedRequest, NoStaleDrafts, TableWidth

CORE: tuple[type[Rule], ...] = (
    BatchShape,
    TokenBudget,
    RequestLimit,
    CacheCapacity,
    KvIntegrity,
    Reclaim,
    DpLockstep,
    DpStepType,
    Outputs,
    Refusal,
    Progress,
    ContinuousAdmission,
    ExclusionReason,
    NoCrash,
    *CORE_RULES,
)
"""On for every engine, unless it waives one. Those that features add come last."""

POLICY: tuple[type[Rule], ...] = (
    SinglePhase,
    Fcfs,
    PriorityOrder,
    DecodeFirst,
    WorkConserving,
    BoundedWait,
    PrefixReuse,
    NoLostHit,
    NoNeedlessRow,
    NoSkippedRequest,
    NoStaleDrafts,
    TableWidth,
    NoTokenAfterAbort,
    TrueCounters,
    *POLICY_RULES,
)
"""On where the engine promises one."""

RULES = {rule.id: rule for rule in (*CORE, *POLICY)}


def catalogue(profile: Profile) -> list[type[Rule] | Listed]:
    """The rules that get a verdict: the suite's, then the project's own."""
    return [*RULES.values(), *own_rules(profile)]


def applicable(profile: Profile) -> list[type[Rule] | Listed]:
    """The rules that an engine with this profile could break."""
    return [rule for rule in catalogue(profile) if _applies(rule, profile)]


def _applies(rule: type[Rule] | Listed, profile: Profile) -> bool:
    if rule in POLICY:
        return rule.id in profile.promises
    return rule.needs is None or rule.needs in profile.features
