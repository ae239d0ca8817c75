"""Plays one scenario, and says whether it fails in a way that is new.

Every search goes through here, so every scenario meets every rule. A violation gets a second look
before it counts:

- Where there are known defects, the run is played on past it, and `Excuses` sorts all that it
  broke.
- It must happen again in a new process, since a thousand instances in one can use something up.
- A last request that goes unserved is a leak only if a fresh engine can serve it.
- A hang costs the profile's whole timeout, so only the first of each kind is waited out.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from attrs import evolve, frozen

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding, Findings
from stepcheck.run.client import last_requests_alone
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.runner import Outcome
from stepcheck.run.sandbox import Player
from stepcheck.run.terms import IN_FULL, Terms, playing_on
from stepcheck.search.excuses import Excused, Excuses
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_SIMPLEST = Scenario(
    Config(max_batch_tokens=16, max_batch_requests=2, block_size=4, num_blocks=8, max_model_len=16),
    [ScriptedRequest("a", prompt=(7, 8, 9), max_tokens=2)],
)
_TRIES_IN_A_NEW_PROCESS = 5


@frozen
class Played:
    scenario: Scenario
    outcome: Outcome
    """Up to its first violation, but with all that was exercised and served after that."""
    new: Sequence[Finding] = ()
    """In the order of their coming. The later ones may well be effects of the first."""
    excused: Sequence[Excused] = ()
    unrepeated: Finding | None = None
    """A failure that did not happen again, and is not charged."""


class Harness:
    def __init__(
        self,
        target: Target,
        player: Player,
        excuses: Excuses | None = None,
        accepting: bool = False,
    ) -> None:
        """With `accepting`, new failures are about to become known, so it plays on past them."""
        self.target = target
        self.accepting = accepting
        self._player = player
        self._excuses = excuses if excuses and excuses.entries else None
        self._confirmed = Findings()
        self._has_hung = False
        """Once it has, a call that is far slower than any before counts as a hang."""

    def smoke_test(self) -> None:
        """Raise one set-up error for an adapter that cannot even be built."""
        violation = self._run(self.target.adapt(_SIMPLEST, oversize=False), IN_FULL).violation
        if violation and violation.call == "__init__":
            raise AdapterError(f"{violation.message}\n{violation.traceback}".rstrip())

    def play(self, scenario: Scenario, terms: Terms = IN_FULL) -> list[Played]:
        """As `play_once`, but a failure that could end up in the report has to be repeated."""
        was_hasty = self._has_hung
        results = self.play_once(scenario, terms)
        first = next((played.new[0] for played in results if played.new), None)
        if first is None or not self._confirmed.would_keep(first):
            return results
        hung = any(played.outcome.hung for played in results)
        in_doubt = hung and was_hasty and first.symptom not in self._confirmed
        for _ in range(1 if hung else _TRIES_IN_A_NEW_PROCESS):
            self._player.close()
            self._has_hung &= not in_doubt
            results = self.play_once(scenario, terms.untimed())
            if again := [played.new[0] for played in results if played.new]:
                self._confirmed.keep(again[0])
                return results
        self._has_hung |= was_hasty
        # What only the short timeout took for a hang is not worth a word.
        return [
            *results[:-1],
            evolve(results[-1], unrepeated=None if hung and was_hasty else first),
        ]

    def play_once(self, scenario: Scenario, terms: Terms = IN_FULL) -> list[Played]:
        """The scenario's own result comes last.

        If its last request is not served, that request is played alone on a fresh engine. If it
        fails there under another rule, nothing has leaked, and that run is the failure.
        """
        runs = self._runs(scenario, terms)
        last_terms, last = runs[-1]
        if not (leak := last.violation) or leak.clause != "last-request":
            return [self._sorted(scenario, runs)]
        alone = last_requests_alone(scenario, self.target.largest_request(scenario.config))
        fresh = self._runs(alone, terms.untimed())
        if not (broken := fresh[0][1].violation) or broken.rule == leak.rule:
            return [self._sorted(scenario, runs)]
        if not is_mismatch(broken):  # With a mismatch, it was served all the same.
            runs[-1] = (
                last_terms,
                evolve(last, violation=None, exercised=last.exercised - {leak.rule}),
            )
        return [self._sorted(alone, fresh), self._sorted(scenario, runs)]

    def new_failures(
        self, scenario: Scenario, terms: Terms, shadow_only: bool
    ) -> Sequence[Finding]:
        """In haste, for the shrinker."""
        play = partial(self._player.play, scenario, short_timeout=True, shadow_only=shadow_only)
        return self._sorted(scenario, self._as_far_as_needed(playing_on(play, terms))).new

    def _runs(self, scenario: Scenario, terms: Terms) -> list[tuple[Terms, Outcome]]:
        return self._as_far_as_needed(playing_on(partial(self._run, scenario), terms))

    def _as_far_as_needed(
        self, runs: Iterator[tuple[Terms, Outcome]]
    ) -> list[tuple[Terms, Outcome]]:
        return list(runs if self._excuses or self.accepting else islice(runs, 1))

    def _sorted(self, scenario: Scenario, runs: Sequence[tuple[Terms, Outcome]]) -> Played:
        (terms, first), (_, last) = runs[0], runs[-1]
        if first.violation is None:
            return Played(scenario, first)
        failures = [each for run in runs if (each := Finding.of(self.target, scenario, *run))]
        excused, new = self._excuses.sort(failures, terms) if self._excuses else ([], failures)
        exercised = first.exercised | last.exercised
        outcome = evolve(first, exercised=exercised, served=last.served, hung=last.hung)
        return Played(scenario, outcome, new, excused)

    def _run(self, scenario: Scenario, terms: Terms) -> Outcome:
        outcome = self._player.play(scenario, terms, short_timeout=self._has_hung)
        self._has_hung |= outcome.hung
        return outcome
