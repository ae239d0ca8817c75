"""Holds a run to the figures of a baseline, if the two can be compared.

The engine and its settings may have changed, since that is what a gate is for. The traffic, the
costs and the model of time may not: figures would move for no fault of the engine's. Those end the
command with no verdict, and with what to do about it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import asdict, fields_dict, frozen

from stepcheck.engines.identity import file_name
from stepcheck.engines.overrides import Override
from stepcheck.files import pyproject
from stepcheck.files.errors import InputError
from stepcheck.workload import baseline
from stepcheck.workload.baseline import Accepted
from stepcheck.workload.figures import BETTER, Figures, spell
from stepcheck.workload.simulation import Setup
from stepcheck.workload.timing import Cost

_NOT_THE_ENGINE = "That says nothing about the engine"
_MATTERS_ONLY_WITH = {"host_ms": "overlap", "draft_acceptance": "draft_tokens"}
_FIRST_ACCEPTANCE = 0.625
"""Formats 1 and 2 do not state it."""


@frozen
class Gate:
    path: Path
    accepted: Accepted
    settings: Mapping[str, tuple[Any, Any]]
    """Each that differs: as it was accepted, and as it is now."""
    may_be_other_ids: bool
    """The traffic has prefix ids, of which the baseline is too old to have a fingerprint."""

    def regressions(self, figures: Figures) -> list[str]:
        worse, tolerance = [], self.accepted.tolerance
        for name, before in self.accepted.figures.items():
            now = getattr(figures, name)
            if before is None:
                continue
            if now is None or (before - now) * BETTER[name] > tolerance * before:
                was = f"the baseline has {spell(name, before)}"
                worse.append(f"{name} is {spell(name, now)}, and {was}, within {tolerance:.1%}")
        same_hits = self.accepted.figures.get("prefix_hit_rate") == figures.prefix_hit_rate
        drafts = self.accepted.setup.get("draft_tokens")  # Which are right depends on the tokens.
        if worse and self.may_be_other_ids and not self.settings and (drafts or not same_hits):
            raise InputError(
                f"{worse[0]}. But {self.path} is from a release that did not record prefix ids, "
                "so the traffic may differ; run --accept with an engine that you trust"
            )
        return worse

    def differences(self, figures: Figures) -> Iterator[str]:
        """What other settings have done to the figures."""
        if not self.settings:
            return
        yield f"The settings differ from those of {self.path}: {_spelt(self.settings)}."
        for name, before in self.accepted.figures.items():
            was, now = spell(name, before), spell(name, getattr(figures, name))
            if was != now:
                yield f"  {name} goes from {was} to {now}"

    def to_json(self) -> dict[str, Any]:
        return {
            "baseline": str(self.path),
            "tolerance": self.accepted.tolerance,
            "figures": dict(self.accepted.figures),
            "settings": {
                name: {"accepted": before, "now": now}
                for name, (before, now) in self.settings.items()
            },
        }


def own_baseline(override: Override, workload: Path) -> Path:
    """Where `--accept` writes."""
    paths = [_path(folder, workload) for folder in override.folder_names]
    return next(filter(Path.exists, paths), paths[0])


def nearest_baseline(override: Override, workload: Path) -> Path:
    """Its own, or else that of the engine without settings, or else of the engine with others."""
    own, name = own_baseline(override, workload), override.target.name
    for path in (own, _path(file_name(name), workload)):
        if path.exists():
            return path
    others = []
    for path in sorted(own.parents[2].glob(f"*/workloads/{own.name}")):
        with suppress(InputError):  # Another engine's damaged file is no concern of this one.
            if baseline.load(path).engine == name:
                others.append(path)
    if len(others) > 1:
        listed = ", ".join(map(str, others))
        raise InputError(f"{name} has several baselines ({listed}); pick one with --baseline")
    return others[0] if others else own


def open_gate(path: Path, override: Override, setup: Setup) -> Gate:
    accepted = baseline.load(path)
    is_early = accepted.format < baseline.FORMAT
    settings = _differing(_settings(accepted.setup), _settings(baseline.describe(setup)))
    again = "run the same command with --accept in place of --gate"
    if problem := _other_traffic(accepted, setup):
        again = again if accepted.file else f"delete that file, and {again}"
    elif is_early:
        problem = _earlier_model(accepted, settings, override)
    if problem := problem or _other_costs(accepted, setup.cost):
        raise InputError(f"{path}: {problem}. {_NOT_THE_ENGINE}. To accept again, {again}")
    return Gate(path, accepted, settings, is_early and len(setup.workload.segments) > 0)


def _path(folder: str, workload: Path) -> Path:
    project = pyproject.find(Path.cwd())
    home = (project.parent if project else Path.cwd()) / "conformance" / "baseline"
    return home / folder / "workloads" / f"{file_name(workload.name)}.json"


def _other_traffic(accepted: Accepted, setup: Setup) -> str | None:
    now = setup.workload.describe()
    match accepted.other_traffic(setup):
        case None:
            return None
        case "sharing":
            return "the traffic differs from what was accepted, in its prefix ids or conversations"
    if not accepted.traffic:
        return (
            "the traffic differs from what was accepted, or an earlier release read the file "
            f"otherwise: it is now {now}"
        )
    if accepted.traffic == now:
        return "the traffic differs from what was accepted, in the times, lengths or prefix ids"
    return f"the traffic differs: it was {accepted.traffic:.200}, and is now {now}"


def _earlier_model(
    accepted: Accepted, settings: Mapping[str, tuple[Any, Any]], override: Override
) -> str | None:
    if accepted.setup.get("overlap"):
        return (
            "it was accepted under an earlier model of time, which charged overlap an extra batch "
            "and had no host time. The corrected model gives other figures"
        )
    defaults = override.target.profile.defaults
    switched = {
        name: (before, now)
        for name, (before, now) in settings.items()
        if name in defaults and defaults[name] == now
    }
    if switched:
        return (
            "it was accepted by an earlier release, which did not play an engine with its own "
            f"defaults. Those give other figures: {_spelt(switched)}"
        )
    return None


def _other_costs(accepted: Accepted, cost: Cost) -> str | None:
    before = {"draft_acceptance": _FIRST_ACCEPTANCE, **accepted.setup}
    differing = {
        name: (before.get(name), now)
        for name, now in asdict(cost).items()
        if before.get(name) != now
        and (name not in _MATTERS_ONLY_WITH or before.get(_MATTERS_ONLY_WITH[name]))
    }
    return f"the modelled costs differ: {_spelt(differing)}" if differing else None


def _settings(setup: Mapping[str, Any]) -> dict[str, Any]:
    others = {*baseline.TRAFFIC, *fields_dict(Cost)}
    settings = {name: value for name, value in setup.items() if name not in others}
    if isinstance(settings.get("options"), Mapping):
        settings |= {f"options.{name}": value for name, value in settings.pop("options").items()}
    return settings


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (before.get(name), now.get(name)) for name in {**before, **now}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _spelt(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(
        f"{name} from {json.dumps(before):.80} to {json.dumps(now):.80}"
        for name, (before, now) in changes.items()
    )
