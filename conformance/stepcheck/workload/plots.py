"""The report of a simulation: the figures of each engine, and their course over modelled time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stepcheck.explain import html
from stepcheck.workload.comparison import Trial, comparison, describe_cost, describe_workload
from stepcheck.workload.meter import PLOTS

WIDTH, HEIGHT = 460, 150


class Plot(NamedTuple):
    title: str
    right: float
    top: float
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
        plots=[plot for name in PLOTS if (plot := _plot(name, trials)).lines],
        width=WIDTH,
        height=HEIGHT,
    )


def _plot(name: str, trials: Sequence[Trial]) -> Plot:
    runs = enumerate(trial.simulation.plots for trial in trials)
    series = {place: plots[name] for place, plots in runs if plots and name in plots}
    points = [point for each in series.values() for point in each]
    right = _round_up(max((x for x, _ in points), default=0))
    top = _round_up(max((y for _, y in points), default=0))
    lines = {
        place: " ".join(f"{WIDTH * x / right:.1f},{HEIGHT * (1 - y / top):.1f}" for x, y in each)
        for place, each in series.items()
    }
    return Plot(name, right, top, lines)


def _round_up(value: float) -> float:
    """To a number that reads well on an axis."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(
        step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value * 0.999
    )
