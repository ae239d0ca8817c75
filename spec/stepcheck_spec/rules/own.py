"""Rules that a project adds for itself. They see the public records, and none of the ledger."""

from collections.abc import Sequence
from typing import ClassVar, NoReturn

from attrs import astuple, field, frozen

from stepcheck_spec.errors import adapter_fault
from stepcheck_spec.events import Aborted, Action, Entered, Event, Notice, Ran, Stepped, Submitted
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Batch, Config, Request, Sampled, Step
from stepcheck_spec.rules.base import Broken, Violation


class Rule:
    """A rule of your own. One instance watches one run, and hears each event after the suite's."""

    id: ClassVar[str]
    """Lower-case words and digits, joined by hyphens."""
    exercised_when: ClassVar[str] = "the rule set `exercised`"
    """What ends the sentence "it could not have failed: that takes a scenario in which ..."."""
    needs: ClassVar[str | None] = None
    """The feature without which the rule is not applicable."""
    strains: ClassVar[Sequence[object]] = ()
    """`Shape`s of scenario in which the rule is hard to keep. They give it a search of its own."""

    exercised: bool = False
    """Set it where the rule could have failed. A rule that never does is not reported to pass."""
    step_number: int = 0
    """The step that is under way, or about to begin."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def on_submit(self, request: Request) -> None:
        """A request is handed to the engine."""

    def on_abort(self, request_id: str) -> None:
        """The client gives up on a request that has not ended."""

    def on_reset(self, voided: bool) -> None:
        """The engine has answered a cache reset."""

    def on_batch(self, batch: Batch, results: Sequence[Sampled]) -> None:
        """A rank has launched a forward pass."""

    def on_collective(self, rank: int, name: str) -> None:
        """A rank has entered a named collective."""

    def on_step(self, step: Step) -> None:
        """A step is over, on every rank."""

    def fail(self, message: str, *request_ids: str, clause: str = "") -> NoReturn:
        """End the run as a failure. Those with different clauses are shrunk and accepted apart."""
        requests = tuple(map(str, request_ids))
        raise Broken(Violation(self.id, str(clause), self.step_number, str(message), requests))


@frozen
class Listed:
    """A rule that a project lists. Without `kind`, it pickles to where that cannot be imported."""

    id: str
    summary: str
    exercised_when: str
    needs: str | None
    kind: type[Rule] | None


@frozen
class ProjectProfile(Profile):
    """An engine's profile, with the rules that the project around it adds."""

    rules: tuple[Listed, ...] = field(kw_only=True)


def own_rules(profile: Profile) -> tuple[Listed, ...]:
    return profile.rules if isinstance(profile, ProjectProfile) else ()


class Watcher:
    """Stands between the checker and a project's rule, whose own faults are not the engine's."""

    def __init__(self, kind: type[Rule], config: Config) -> None:
        self.id = kind.id
        try:
            self.rule = kind(config)
        except BaseException as error:
            self._disown(error)

    def hear(self, event: Event, step: int) -> Violation | None:
        try:
            self.rule.step_number = step
            _tell(self.rule, event)
        except Broken as broken:
            self.rule.exercised = True
            return broken.violation
        except BaseException as error:
            self._disown(error)
        return None

    def _disown(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyboardInterrupt):
            raise error
        raise adapter_fault(f"the rule {self.id}", error) from error


def watchers(profile: Profile, config: Config) -> list[Watcher]:
    return [
        Watcher(rule.kind, config)
        for rule in own_rules(profile)
        if rule.kind and (rule.needs is None or rule.needs in profile.features)
    ]


def _tell(rule: Rule, event: Event) -> None:
    match event:
        case Ran(batch, results):
            rule.on_batch(batch, results)
        case Stepped(step):
            rule.on_step(step)
        case Submitted(request):
            rule.on_submit(request)
        case Aborted(request_id):
            rule.on_abort(request_id)
        case Action() | Notice() if hook := getattr(rule, f"on_{event.name}", None):
            hook(*astuple(event, recurse=False))
        case Entered(rank, name):
            rule.on_collective(rank, name)
