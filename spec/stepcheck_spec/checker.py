"""Feeds a run's events to the rules, and charges the run to the first one that it breaks."""

from collections.abc import Collection
from functools import cache

from attrs import evolve

from stepcheck_spec.aftermath import after_effects, is_among, is_final
from stepcheck_spec.events import (
    Aborted,
    Action,
    Crashed,
    Entered,
    Event,
    Notice,
    Ran,
    Stepped,
    Submitted,
)
from stepcheck_spec.features.catalogue import AMENDED_RULES, AMENDMENTS, suspended
from stepcheck_spec.features.meaning import POLICIES
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Broken, Rule, Violation
from stepcheck_spec.rules.catalogue import CORE, POLICY
from stepcheck_spec.rules.liveness import NoCrash, Progress
from stepcheck_spec.rules.own import watchers
from stepcheck_spec.rules.reclaim import Reclaim, unserved

_ENDING_THE_RUN = frozenset(rule.id for rule in CORE if rule.ends_the_run)


class Checker:
    """Judges one run. It does no I/O, and knows nothing of how the events came about."""

    def __init__(
        self, config: Config, largest_request: int, profile: Profile, past: Collection[str] = ()
    ) -> None:
        """It looks past the violations whose codes are in `past`, and past their after-effects."""
        self.ledger = Ledger(config, largest_request, profile.patience, AMENDMENTS)
        self.violation: Violation | None = None
        self.waived: set[str] = set()
        """The waived rules that were broken."""
        self.over = False
        """Once this is set, further events are ignored."""
        self._waivers = profile.waivers
        self._past = set(past)
        self._spoilt: set[str] = set()
        """The rules that were no longer judged before anything had exercised them."""
        rules = _rules_for(config, profile)
        self._rules = [rule(self.ledger) for rule in rules]
        self._watchers = watchers(profile, config)
        self._hooks = {
            hook: [getattr(self._rules[place], hook) for place in places]
            for hook, places in _listeners(rules).items()  # type: ignore[arg-type]
        }

    @property
    def exercised(self) -> frozenset[str]:
        """The rules that could have failed so far."""
        own = [watcher.id for watcher in self._watchers if watcher.rule.exercised]
        return frozenset([rule.id for rule in self._rules if rule.exercised] + own) - self._spoilt

    def feed(self, event: Event) -> None:
        if self.over:
            return
        ledger, number = self.ledger, self.ledger.step
        match event:
            case Ran(batch, results):
                ran = ledger.examine(batch)
                self._judge("on_batch", ran)
                ledger.apply(ran, results)
                if not self.over:
                    self._judge("on_answer", ran)
            case Stepped(step):
                self._judge("on_step", ledger.close_step(step))
                ledger.next_step()
                while tracked := ledger.forget():
                    self._judge("on_forget", tracked)
            case Submitted(request, last):
                self._judge("on_submit", ledger.submit(request, last))
            case Aborted(request_id):
                ledger.abort(request_id)
            case Action():
                ledger.act(event)
                self._judge("on_action", event)
            case Notice():
                ledger.note(event)
                self._judge("on_notice", event)
            case Entered():
                self._judge("on_collective", event)
            case Crashed():
                self._judge("on_crash", event)
        for watcher in self._watchers:
            if not self.over and (violation := watcher.hear(event, number)):
                self._charge(violation)

    def _judge(self, hook: str, fact: object) -> None:
        for judge in self._hooks[hook]:
            try:
                judge(fact)
            except Broken as broken:
                judge.__self__.exercised = True
                self._charge(broken.violation)
                if self.violation:
                    return

    def _charge(self, violation: Violation) -> None:
        stuck = violation.rule in (Progress.id, NoCrash.id)
        if stuck and (last := [tracked for tracked in self.ledger.open.values() if tracked.last]):
            violation = evolve(
                violation,
                rule=Reclaim.id,
                clause="last-request",
                message=unserved(last[0], violation.message),
                named=tuple(dict.fromkeys((last[0].id, *violation.named))),
            )
        if violation.rule in self._waivers:
            self.waived.add(violation.rule)
            self.over |= violation.rule in _ENDING_THE_RUN
        elif is_among(violation, self._past):
            if effects := after_effects(violation) - self._past:
                self._spoilt |= effects - self.exercised
                self._past |= effects
            self.over |= is_final(violation)
        else:
            self.violation = violation
            self.over = True


def _rules_for(config: Config, profile: Profile) -> tuple[type[Rule], ...]:
    """In the order of the catalogue, each followed by its amendments."""
    rules = (*CORE, *(rule for rule in POLICY if rule.id in profile.promises))
    amended = [rule for rule in AMENDED_RULES if rule.applies(config)]
    replaced = {rule.id for rule in amended if rule.replaces}
    idle = suspended(config)
    chosen: list[type[Rule]] = []
    for rule in rules:
        if rule.id in idle or (POLICIES in idle and rule in POLICY):
            continue
        chosen += [rule] if rule.id not in replaced and rule.applies(config) else []
        chosen += [each for each in amended if each.id == rule.id]
    return tuple(chosen)


@cache
def _listeners(rules: tuple[type[Rule], ...]) -> dict[str, list[int]]:
    """For each hook, the places of the rules that override it."""
    return {
        hook: [place for place, rule in enumerate(rules) if getattr(rule, hook) is not default]
        for hook, default in vars(Rule).items()
        if hook.startswith("on_")
    }
