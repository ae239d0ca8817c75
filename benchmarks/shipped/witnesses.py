"""Plays each bug's witness, to show that the bug is live. This runs no search."""

from collections.abc import Sequence
from functools import partial

from benchmarks.shipped.apart import once_apart
from benchmarks.shipped.bug import Bug, Host
from benchmarks.shipped.planting import planted, sound
from stepcheck.engines.target import Target
from stepcheck.run.sandbox import Sandbox
from stepcheck_spec.engine import Engine


def flaws_of(host: Host, bugs: Sequence[Bug]) -> list[list[str]]:
    """What is wrong with the witness of each of a host's bugs. This process stays unedited."""

    def check_all() -> list[list[str]]:
        engine = sound(host)
        return [once_apart(partial(_flaws, bug, engine)) for bug in bugs]

    return once_apart(check_all)


def _flaws(bug: Bug, engine: type[Engine]) -> list[str]:
    with planted(bug, engine) as (canary, conforms_unedited), Sandbox(engine) as sandbox:
        if objection := Target(engine.__name__, engine).objection(bug.witness):
            return [f"the engine cannot take it: {objection}"]
        violation = sandbox.play(bug.witness).violation
        broken = violation and violation.rule
        checks = {
            "it does not trigger the canary": canary.triggered,
            f"it breaks {broken}, and should break {bug.breaks}": broken == bug.breaks,
            "it fails without the edits too": conforms_unedited(bug.witness),
        }
    return [flaw for flaw, holds in checks.items() if not holds]
