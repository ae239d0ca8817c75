"""What every rule is made of."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple, NoReturn

from attrs import Factory, define, field, frozen

from stepcheck_spec.events import Action, Crashed, Entered, Notice
from stepcheck_spec.facts import CheckedBatch, CheckedStep, TrackedRequest
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.pools import SHARED
from stepcheck_spec.records import Config, Feature


class NamedBlock(NamedTuple):
    """A block of a rank's memory, or of a store with a name."""

    memory: int | str
    id: int

    def __str__(self) -> str:
        memory = self.memory if isinstance(self.memory, str) else f"rank {self.memory}"
        return f"block {self.id} of {memory}"


class Limit(NamedTuple):
    """A field of the config, as a bound on one rank or, with no rank, on all."""

    setting: str
    rank: int | None = None
    pool: int = SHARED
    """For `num_blocks`, the place of the cache whose own pool is meant."""


@frozen
class Violation:
    """A broken rule, in a sentence that carries the values.

    The keyword-only fields say what that sentence names, so that a picture can point at it.
    """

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
    named: tuple[str, ...] = field(
        default=Factory(lambda self: self.requests, takes_self=True), kw_only=True
    )
    """The requests. By default they are all of `requests`, which may also have bystanders."""
    moments: tuple[tuple[str, int], ...] = field(default=(), kw_only=True)
    """Named requests, each with the step in which it played its part, if that may be earlier."""
    blocks: tuple[NamedBlock, ...] = field(default=(), kw_only=True)
    ranks: tuple[int, ...] = field(default=(), kw_only=True)
    limit: Limit | None = field(default=None, kw_only=True)
    items: tuple[str, ...] = field(default=(), kw_only=True)
    transfers: tuple[int, ...] = field(default=(), kw_only=True)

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

    def fail(
        self,
        clause: str,
        message: str,
        *requests: str,
        named: Iterable[str] | None = None,
        moments: Iterable[tuple[str, int]] = (),
        blocks: Iterable[NamedBlock] = (),
        ranks: Iterable[int] = (),
        limit: Limit | None = None,
        items: Iterable[str] = (),
        transfers: Iterable[int] = (),
    ) -> NoReturn:
        """The keywords are those of `Violation`. Give all that the message names, and no more."""
        violation = Violation(
            self.id,
            clause,
            self.run.step,
            message,
            requests,
            named=requests if named is None else tuple(named),
            moments=tuple(moments),
            blocks=tuple(blocks),
            ranks=tuple(ranks),
            limit=limit,
            items=tuple(items),
            transfers=tuple(transfers),
        )
        raise Broken(violation)


def count(number: int, noun: str) -> str:
    """`1 token`, `2 tokens`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
