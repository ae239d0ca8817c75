"""What every rule is made of."""

from collections.abc import Mapping
from typing import ClassVar, NoReturn

from attrs import define, frozen

from stepcheck_spec.events import Action, Crashed, Entered, Notice
from stepcheck_spec.facts import CheckedBatch, CheckedStep, TrackedRequest
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Config, Feature


@frozen
class Violation:
    """A broken rule, in a sentence that carries the values."""

    rule: str
    clause: str
    step: int
    message: str
    requests: tuple[str, ...] = ()
    """The few requests whose stories explain it."""
    place: str = ""
    """For a crash, where in the engine it happened."""
    traceback: str = ""
    call: str = ""
    """For a crash, the method of the engine that did not return."""

    @property
    def code(self) -> str:
        """`reclaim/blocks`."""
        return f"{self.rule}/{self.clause}"


class Broken(Exception):
    """Carries a violation from a rule to the checker. An engine never sees it."""

    def __init__(self, violation: Violation) -> None:
        self.violation = violation


@define(eq=False)
class Rule:
    """One rule, watching one run. Its docstring sums it up, and its clauses are normative."""

    id: ClassVar[str]
    clauses: ClassVar[Mapping[str, str]]
    exercised_when: ClassVar[str]
    needs: ClassVar[Feature | None] = None
    """The feature without which the rule is not applicable."""
    ends_the_run: ClassVar[bool] = False
    """A run that has broken it might never end, so it stops there even if the rule is waived."""

    replaces: ClassVar[bool] = False
    """For a feature's amendment to a rule: the original stands down where this one applies."""

    run: Ledger
    exercised: bool = False
    """The rule could have failed in this run."""

    @classmethod
    def applies(cls, config: Config) -> bool:
        """Whether to watch a run at all. One that does not costs it nothing."""
        return True

    def on_submit(self, tracked: TrackedRequest) -> None:
        """A request has just been submitted."""

    def on_action(self, action: Action) -> None:
        """The engine has answered an action, such as a cache reset."""

    def on_notice(self, notice: Notice) -> None:
        """A transfer has started, or the like."""

    def on_batch(self, ran: CheckedBatch) -> None:
        """A batch is launched. The ledger still shows the time before it."""

    def on_answer(self, ran: CheckedBatch) -> None:
        """The model has answered that batch, and the ledger shows the time after it."""

    def on_collective(self, entered: Entered) -> None:
        """A rank has entered a collective."""

    def on_step(self, step: CheckedStep) -> None:
        """A step is over. The ledger already shows its batches and its outputs."""

    def on_crash(self, crash: Crashed) -> None:
        """A call did not return."""

    def on_forget(self, tracked: TrackedRequest) -> None:
        """The ledger has dropped a request that ended long ago. Drop what you keep of it too."""

    def fail(self, clause: str, message: str, *requests: str) -> NoReturn:
        raise Broken(Violation(self.id, clause, self.run.step, message, requests))


def count(number: int, noun: str) -> str:
    """`1 token`, `2 tokens`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
