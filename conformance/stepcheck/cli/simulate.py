"""`stepcheck simulate`: a workload through an engine, with every rule on, and what it cost."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from attrs import evolve, fields_dict

from stepcheck.cli.bar import bar
from stepcheck.cli.options import Command, finite, override_options, record_option
from stepcheck.engines.overrides import Override
from stepcheck.explain import terminal
from stepcheck.files.errors import InputError
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import blaming
from stepcheck.files.outputs import RECORDING, SIMULATION, check_outputs
from stepcheck.scenarios import scenario_file
from stepcheck.workload import baseline, limits, plots, simulation
from stepcheck.workload import file as workload_file
from stepcheck.workload.comparison import Trial, comparison, describe_cost, describe_workload
from stepcheck.workload.formats import PREFIX_BLOCK, Hints
from stepcheck.workload.gate import nearest_baseline, open_gate, own_baseline
from stepcheck.workload.reduce import reduce
from stepcheck.workload.simulation import Setup
from stepcheck.workload.times import MICROSECONDS_IN
from stepcheck.workload.timing import Cost
from stepcheck.workload.traffic import Workload

_POSITIVE, _NATURAL = click.IntRange(1, 10**9), click.IntRange(min=0)
_OPEN_PER_SEAT = 4
_COST = Cost()


def _amount(
    name: str, default: float | None, help: str, least: float = 0, most: float = 1e6
) -> Callable[[Command], Command]:
    kind = click.FloatRange(least, most)
    return click.option(name, default=default, type=kind, callback=finite, help=help)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


_FILE = _together(
    click.option("--prompt-column", metavar="NAME", help="The prompt's length. A+B adds two up."),
    click.option("--output-column", metavar="NAME", help="The output's length."),
    click.option("--time-column", metavar="NAME", help="The arrival, as a date or a number."),
    click.option("--time-unit", type=click.Choice(list(MICROSECONDS_IN)), help="Of such numbers."),
    click.option("--day-first/--month-first", default=None, help="For dates such as 01/02/2026."),
    _amount("--rate", None, "In place of times, so many arrivals a second.", least=1e-6),
    click.option("--all-at-once", is_flag=True, help="In place of times, all arrive together."),
    click.option("--prefix-column", metavar="NAME", help="A list of ids of prompt blocks."),
    click.option("--prefix-block", type=_POSITIVE, help=f"Tokens an id. Usually {PREFIX_BLOCK}."),
    click.option("--session-column", metavar="NAME", help="What a conversation's turns share."),
    click.option("--history/--no-history", default=None, help="Add earlier turns to a prompt."),
    click.option("--run", type=_POSITIVE, metavar="N", help="Of a benchmark's several results."),
    click.option("--first", type=_POSITIVE, metavar="N", help="Play only the first N requests."),
    _amount("--speed", 1, "Make requests arrive this many times as fast.", least=1e-6),
)
_LIMITS = _together(
    click.option("--max-batch-tokens", type=_POSITIVE, help=f"By default {limits.BUDGET}."),
    click.option("--max-batch-requests", type=_POSITIVE, help=f"By default {limits.SEATS}."),
    click.option("--block-size", type=_POSITIVE, help=f"By default {limits.BLOCK_SIZE}."),
    click.option("--num-blocks", type=_POSITIVE, help=f"By default {limits.POOL_TOKENS} tokens."),
    click.option("--max-model-len", type=_POSITIVE, help="By default it fits every request."),
    click.option("--chunked-prefill/--no-chunked-prefill", default=None, help="On if declared."),
    click.option("--prefix-cache/--no-prefix-cache", default=None, help="Reuse shared prefixes."),
    click.option(
        "--overlap", type=_NATURAL, help="Batches launched ahead. By default the engine's."
    ),
    click.option("--draft-tokens", type=_NATURAL, help="Drafts for each decode."),
    click.option("--ranks", type=_POSITIVE, help="They take requests in turn."),
    click.option("--concurrency", type=_POSITIVE, help="Open requests. By default 4 a seat."),
)
_COSTS = _together(
    _amount("--batch-ms", _COST.batch_ms, "The modelled time of any batch.", least=1e-3),
    _amount("--token-ms", _COST.token_ms, "More for each token in it."),
    _amount("--context-ms", _COST.context_ms, "More for each position that a row reads."),
    _amount("--host-ms", None, "The part of --batch-ms that overlap can hide. By default a tenth."),
    _amount("--draft-acceptance", _COST.draft_acceptance, "The share of right drafts.", most=1),
)


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(path_type=Path))
@override_options
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each engine.")
@click.option("--html", "page", metavar="OUT", type=Path, help="Also write a report with plots.")
@record_option
@click.option("--gate", is_flag=True, help="Fail if a figure is worse than the baseline's.")
@click.option("--baseline", "against", metavar="FILE", type=Path, help="With --gate, which one.")
@click.option("--accept", is_flag=True, help="Write the figures into the baseline.")
@_amount(
    "--tolerance", None, f"With --accept, the share of slack. By default {baseline.TOLERANCE}."
)
@_FILE
@_LIMITS
@_COSTS
def simulate(
    file: Path,
    engines: tuple[str, ...],
    python: str | None,
    fit: bool | None,
    as_json: bool,
    page: Path | None,
    record: Path | None,
    gate: bool,
    against: Path | None,
    accept: bool,
    tolerance: float | None,
    **flags: Any,
) -> None:
    """Play the workload in FILE: a public trace, a benchmark's result, or a log in CSV or JSON."""
    labels = list(dict.fromkeys(engines))
    if record and len(labels) > 1:
        raise InputError("--record takes one engine")
    if (gate and accept) or (tolerance is not None and not accept):
        raise InputError("give either --gate, or --accept with or without --tolerance")
    if against and not gate:
        raise InputError("--baseline goes with --gate")
    check_outputs([(page, SIMULATION), (record, RECORDING)], file)
    may_fit = len(labels) > 1 if fit is None else fit
    plans = list(_plans(file, labels, python, may_fit, flags))
    gates = [
        open_gate(against or nearest_baseline(override, file), override, setup) if gate else None
        for override, setup, _ in plans
    ]
    for override, setup, _ in plans if accept else ():
        baseline.refuse_anothers(own_baseline(override, file), setup)
    trials = [evolve(_try(*plan, record), gate=own) for plan, own in zip(plans, gates, strict=True)]
    for index, trial in enumerate(trials):
        if (figures := trial.simulation.figures) and trial.gate:
            trials[index] = evolve(trial, regressions=trial.gate.regressions(figures))
        elif figures and accept:
            path = own_baseline(trial.override, file)
            baseline.save(path, trial.override.target.name, trial.setup, figures, tolerance)
            click.echo(f"Wrote {path}", err=True)
    for line in (json.dumps(each.to_json()) for each in trials) if as_json else _text(trials):
        click.echo(line)
    if page:
        with blaming(page):
            write_atomically(page, plots.render(file.name, trials))
    verdicts = {trial.verdict for trial in trials}
    sys.exit(1 if verdicts & {"fail", "worse"} else 2 if "unfinished" in verdicts else 0)


def _plans(
    file: Path, labels: list[str], python: str | None, may_fit: bool, flags: dict[str, Any]
) -> Iterator[tuple[Override, Setup, list[str]]]:
    """Takes from `flags` all that is no config field."""
    cost, workload = _cost(flags), _workload(file, flags)
    concurrency = flags.pop("concurrency")
    for label in labels:
        override = Override.named(label, Path.cwd(), python)
        config, changes = limits.configure(override, workload, flags, may_fit)
        usual = _OPEN_PER_SEAT * config.max_batch_requests * config.ranks
        yield override, Setup(workload, config, cost, concurrency or usual), changes


def _cost(flags: dict[str, Any]) -> Cost:
    given = {name: flags.pop(name) for name in fields_dict(Cost)}
    cost = Cost(**{name: value for name, value in given.items() if value is not None})
    if cost.host_ms > cost.batch_ms:
        raise InputError(f"--host-ms is a part of --batch-ms, which is only {cost.batch_ms:g}")
    return cost


def _workload(file: Path, flags: dict[str, Any]) -> Workload:
    hints = Hints(**{name: flags.pop(name) for name in fields_dict(Hints)})
    all_at_once = flags.pop("all_at_once")
    if sum(map(bool, (hints.time_column or hints.time_unit, hints.rate, all_at_once))) > 1:
        raise InputError("give only one of --rate, --all-at-once, and --time-column or --time-unit")
    if all_at_once:
        hints = evolve(hints, rate=math.inf)
    return workload_file.load(file, hints, flags.pop("first")).at_speed(flags.pop("speed"))


def _try(override: Override, setup: Setup, changes: list[str], record: Path | None) -> Trial:
    with bar(override.label, total=int(setup.workload.outputs.sum())) as show:
        run = simulation.simulate(override.target, setup, show, record)
    trial, broken = Trial(override, setup, changes, run), run.outcome.violation
    override.check_start(broken)
    if not broken:
        return trial
    click.echo(f"{broken.rule} is broken. Looking for a small scenario.", err=True)
    if not (finding := reduce(override.target, setup, broken, run.submitted_at)):
        return trial
    path = Path(".stepcheck", "workloads", f"{override.folder_names[0]}-{broken.rule}.json")
    with blaming(path):
        scenario_file.save(path, evolve(finding.scenario, note=finding.violation.message))
    return evolve(trial, finding=finding, scenario=path)


def _text(trials: Sequence[Trial]) -> Iterator[str]:
    cost = describe_cost(trials[0].setup)
    yield from describe_workload(trials[0].setup)
    yield from (line for trial in trials for line in trial.preface())
    if (table := comparison(trials)).rows:
        notes = "\n".join(filter(None, (cost, table.note)))
        yield f"\n{terminal.figures(table.headings, table.rows)}\n{notes}\n"
    for trial in trials:
        yield from trial.conclusion()
        if trial.command:
            yield f"Run it again:  {trial.command}"
