"""The report of a simulation: the figures of each engine, and the curves behind them.

A curve is drawn as stairs, over the very quantity of which its figure is a mean. So the mean height
of the curve is the figure in the table.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from stepcheck.explain import html
from stepcheck.workload import meter
from stepcheck.workload.comparison import Trial, comparison, describe_cost, describe_workload
from stepcheck.workload.statistics import Stairs

WIDTH, HEIGHT = 460, 150
_SHORTEST_SECONDS = 1e-4
"""Where a logarithmic axis ends at the latest."""


class Subject(NamedTuple):
    title: str
    across: str
    """What runs from left to right."""
    link: str
    """How it bears on the table."""
    is_logarithmic: bool = False


_TIME = "modelled time, s"
_SUBJECTS = {
    meter.FIRST_TOKEN: Subject(
        "Time to first token, s",
        "percentile of the requests",
        "The table has its height at 50 and at 99. The scale is logarithmic.",
        is_logarithmic=True,
    ),
    meter.THROUGHPUT: Subject(
        "Output tokens per second", _TIME, "The table's throughput is its mean over time."
    ),
    meter.BUDGET_USE: Subject(
        "Budget use, %",
        "step",
        "A step's tokens, of the budget. The table has its mean over steps, long or short.",
    ),
    meter.POOL_USE: Subject(
        "Pool use, %",
        "step",
        "The blocks in use after a step. The table has its mean over steps, long or short.",
    ),
    meter.ROWLESS: Subject("Requests without a row", _TIME, "They have arrived, and wait."),
}


class Plot(NamedTuple):
    name: str
    subject: Subject
    right: float
    levels: dict[float, float]
    """The value of each grid line, and how far down it is."""
    lines: dict[int, str]
    """For each engine that has one, by its place, the points of an SVG polyline."""


def render(title: str, trials: Sequence[Trial]) -> str:
    return html.page(
        "simulation.html",
        title=title,
        trials=trials,
        workload=describe_workload(trials[0].setup),
        cost=describe_cost(trials[0].setup),
        figures=comparison(trials),
        plots=[plot for name in _SUBJECTS if (plot := _plot(name, trials))],
        width=WIDTH,
        height=HEIGHT,
        folder=Path.cwd(),
    )


def _plot(name: str, trials: Sequence[Trial]) -> Plot | None:
    runs = enumerate(trial.simulation.plots for trial in trials)
    curves = {place: plots[name] for place, plots in runs if plots and name in plots}
    if not curves:
        return None
    subject, values = _SUBJECTS[name], [y for curve in curves.values() for _, y in curve]
    right = _round_up(max(curve[-1][0] for curve in curves.values()))
    levels, depth = (_logarithmic if subject.is_logarithmic else _linear)(values)
    lines = {place: _points(curve, right, depth) for place, curve in curves.items()}
    return Plot(name, subject, right, {level: depth(level) for level in levels}, lines)


def _points(curve: Stairs, right: float, depth: Callable[[float], float]) -> str:
    starts = [0, *(end for end, _ in curve)]
    return " ".join(
        f"{WIDTH * x / right:.2f},{depth(value):.2f}"
        for start, (end, value) in zip(starts, curve, strict=False)
        for x in (start, end)
    )


def _linear(values: list[float]) -> tuple[list[float], Callable[[float], float]]:
    """The grid lines, and how far down a value lies."""
    top = _round_up(max(values))
    return [0, top / 2, top], lambda value: HEIGHT * (1 - value / top)


def _logarithmic(values: list[float]) -> tuple[list[float], Callable[[float], float]]:
    def power(value: float) -> float:
        return math.log10(max(value, _SHORTEST_SECONDS))

    low = math.floor(power(min(values)))
    high = max(math.ceil(power(max(values))), low + 1)
    levels = [10.0**each for each in range(low, high + 1)]
    return levels, lambda value: HEIGHT * (high - power(value)) / (high - low)


def _round_up(value: float) -> float:
    """To a number that reads well on an axis."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(
        step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value * 0.999
    )
