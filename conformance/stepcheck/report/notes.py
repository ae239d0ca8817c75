"""What a reader must know to weigh the verdicts: what was checked, and how far."""

import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from stepcheck.engines.identity import file_name, folder_name
from stepcheck.engines.secrets import masked
from stepcheck.failures.traits import HAPPENINGS
from stepcheck.files.errors import printable
from stepcheck.report.causes import causes_of
from stepcheck.run import real_model
from stepcheck.search.results import Results
from stepcheck.search.settings import Settings
from stepcheck.search.totals import Totals
from stepcheck_spec.rules.base import count

DIVERGENCE, UNREPEATED = "not-deterministic.json", "not-repeated.json"
_NARROW = {"max_batch_tokens": 4, "max_batch_requests": 2, "num_blocks": 4, "largest_request": 8}
"""A search in which one of these stays lower cannot show much."""
_VAST = {"max_batch_tokens": 256, "max_batch_requests": 64, "num_blocks": 256}
"""A limit that is never lower seldom binds."""
_SITUATIONS = {
    "waited": "a request that waits",
    "partial-chunk": "a prompt in chunks",
    "resumed": "a preemption",
}


class Proviso(NamedTuple):
    """Something that takes from what a pass means."""

    brief: str
    """What follows "passes, with"."""
    sentences: list[str]


def versions() -> dict[str, str]:
    """With the seed and the engine, these decide which scenarios a run plays."""
    found = {"python": platform.python_version()}
    for package in ("stepcheck", "hypothesis"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "unknown"
    return found


def notes(results: Results, settings: Settings) -> list[str]:
    totals = results.totals
    made_by = ", ".join(f"{name} {number}" for name, number in versions().items())
    lines = [
        *(f"Checked {origin}." for origin in results.origins),
        *_base(results, settings),
        *map(str, causes_of(results)),
        f"Features: {', '.join(sorted(results.profile.features)) or 'none'}.",
        *_reach(totals),
        *_left_out(results),
        *(line for each in search_provisos(results, settings) for line in each.sentences),
        *_baseline(results, settings),
    ]
    if settings.model:
        lines.append(real_model.describe(totals.compared, totals.uncompared))
    size = f"{totals.scenarios:,} scenarios, {totals.steps:,} steps, seed {settings.seed}"
    return [shown(line, settings) for line in (*lines, f"Scenarios made by {made_by}.", f"{size}.")]


def search_provisos(results: Results, settings: Settings) -> Iterator[Proviso]:
    yield from _of_the_limits(results.totals)
    if settings.focus:
        sentence = f"FOCUSED ON {', '.join(settings.focus)}, so this is no full check."
        yield Proviso("a focused search", [sentence])
    if doubts := list(_doubts(results, settings)):
        yield Proviso("runs that did not repeat", doubts)


def shown(text: str, settings: Settings) -> str:
    """Safe to print and to upload. A baseline's folder may be named after a whole command."""
    name = settings.identity.name if settings.identity else ""
    if masked(name) != name:
        text = text.replace(file_name(name), folder_name(name))
    return printable(text)


def _base(results: Results, settings: Settings) -> Iterator[str]:
    if results.base is not None:
        code = "; ".join(map(str, results.base))
        yield f"Compared with the base revision {masked(settings.base or '')}: {code}."
        if {each.path for each in results.base} == {each.path for each in results.origins}:
            yield "THE BASE REVISION HAS THE SAME PATHS, so the comparison may say nothing."
    elif settings.base and settings.accept is None:
        yield f"The adapter is new since {settings.base}, so there was no base to compare with."


def _reach(totals: Totals) -> Iterator[str]:
    ranges = [
        f"{name} {int(least)}" + (f"..{int(most)}" if most != least else "")
        for name, (least, most) in totals.ranges.items()
    ]
    yield f"Searched, after fit: {', '.join(ranges)}."
    if scope := totals.exhausted:
        outcome = f"{scope.conforming:,} of {scope.scenarios:,} conform"
        yield f"Played every scenario within these bounds ({outcome}): {scope.bounds}."


def _of_the_limits(totals: Totals) -> Iterator[Proviso]:
    ends = totals.ranges.items()
    if narrow := [f"{name} to {most}" for name, (_, most) in ends if most < _NARROW.get(name, 0)]:
        sentence = f"A NARROW SEARCH: the adapter holds {', '.join(narrow)}, so a pass says little."
        yield Proviso("a narrow search", [sentence])
    if vast := [f"{name} {least:,}" for name, (least, _) in ends if least > _VAST.get(name, least)]:
        unseen = [
            text for word, text in _SITUATIONS.items() if not HAPPENINGS[word] & totals.transitions
        ]
        sentence = (
            f"LARGE LIMITS: the adapter insists on at least {', '.join(vast)}. Most requests were "
            "kept far smaller, so those limits seldom or never bound, and their rules are "
            f"exercised little or not at all. Never seen: {', '.join(unseen) or 'nothing of note'}."
        )
        yield Proviso("limits that seldom bound", [sentence])


def _left_out(results: Results) -> Iterator[str]:
    totals = results.totals
    if results.skipped:
        yield f"Skipped for want of a feature: {', '.join(results.skipped)}."
    if totals.unplayed:
        yield f"There was no time for {count(totals.unplayed, 'built-in scenario')}."
    if totals.cut:
        yield f"Cut for overrunning: {count(totals.cut, 'scenario')}."
    if totals.swallowed:
        yield f"Ended early by an excused failure: {count(totals.swallowed, 'scenario')}."


def _doubts(results: Results, settings: Settings) -> Iterator[str]:
    if divergence := results.divergence:
        yield (
            f"The engine is not deterministic: two runs of {settings.folder / DIVERGENCE} "
            f"differ at step {divergence.step}. One seed may give other verdicts. Look for "
            "a clock, a random choice, the order of a set, or state that outlives an instance."
        )
    for index, finding in enumerate(results.totals.unrepeated.values()):
        place = "" if index else f" The scenario is {settings.folder / UNREPEATED}."
        yield (
            "A failure did not repeat in a new process, and is not charged: "
            f"{finding.violation.rule}: {finding.violation.message.rstrip('.')}. Look for what an "
            f"instance leaves behind, such as open files or threads, or for a race.{place}"
        )


def _baseline(results: Results, settings: Settings) -> Iterator[str]:
    if baseline := results.baseline:
        verb, entries = "Wrote" if settings.accept else "Held to", len(baseline.entries)
        yield f"{verb} {baseline.index}: {count(entries, 'known failure')}."
        if baseline.by_name:
            yield f"Accepted by name: {', '.join(sorted(baseline.by_name))}."
    elif others := sorted(
        path.parent.name for path in settings.home.glob("baseline/*/baseline.json")
    ):
        yield f"This engine has no baseline. {settings.home / 'baseline'} has: {', '.join(others)}."
