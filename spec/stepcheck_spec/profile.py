"""What an engine declares about itself."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from attrs import field, frozen

from stepcheck_spec.converters import FrozenDict, mapping, names, sequence
from stepcheck_spec.records import Scalar
from stepcheck_spec.scenario import Scenario


@frozen
class Known:
    """A defect that is understood, and reported as `known` without failing the run.

    With a `cure`, it excuses the failures that the cure mends, under whichever rule. Without one,
    it excuses by symptom, and must be narrowed by `when` or `matching`.
    """

    rule: str
    """The rule that its scenario breaks."""
    reason: str
    scenario: str | PathLike[str]
    """A file that shows it."""
    when: Callable[[Scenario], bool] | None = None
    """The scenarios that can show it."""
    matching: str = field(default="", kw_only=True)
    """A regular expression that the failure's message or traceback must contain."""
    cure: type | None = field(default=None, kw_only=True)
    """A subclass of the adapter, or a mixin for it, that mends this defect and nothing else."""
    releases: str = field(default="", kw_only=True)
    """Those that have the defect, as pip would name them: `vllm>=0.27.1,<0.28`."""


def _choices(options: Mapping[str, Iterable[Any]]) -> FrozenDict[str, tuple[Any, ...]]:
    return FrozenDict(
        {
            name: tuple(sorted(values, key=repr) if isinstance(values, set | frozenset) else values)
            for name, values in options.items()
        }
    )


@frozen
class Profile:
    """An engine's features, promises and excuses."""

    features: frozenset[str] = field(default=frozenset(), converter=names)
    promises: frozenset[str] = field(default=frozenset(), converter=names)
    """Ids of policy rules."""
    waivers: Mapping[str, str] = field(default=FrozenDict(), converter=mapping)
    """The id of a core rule, and the reason why it does not hold."""
    options: Mapping[str, tuple[Scalar, ...]] = field(default=FrozenDict(), converter=_choices)
    """The name of an option, and the values that the search may try, the plainest first."""
    patience: int = 32
    """In steps. It must cover the slowest option."""
    timeout: float = 60
    """In seconds, for one call."""
    known: tuple[Known, ...] = field(default=(), converter=sequence)
    tried_on: Mapping[str, tuple[str, ...]] = field(
        default=FrozenDict(), converter=_choices, kw_only=True
    )
    """The engine's package, and those of its versions that the adapter has been tried on."""
    defaults: Mapping[str, Scalar] = field(default=FrozenDict(), converter=mapping, kw_only=True)
    """How the engine runs out of the box, for playing a workload: config fields, `options.NAME`."""
