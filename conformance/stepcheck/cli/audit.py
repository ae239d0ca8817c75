"""`stepcheck audit`: whether the deployment that a `vllm serve` line starts has a defect."""

import json
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click
from attrs import asdict, evolve

from stepcheck.audit.trials import Trials
from stepcheck.audit.verdict import Verdict
from stepcheck.audit.verdict import audit as run_audit
from stepcheck.cli.options import finite
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError, printable
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.differences import config_changes
from stepcheck_adapters.api_drift import importing
from stepcheck_spec.plain import without_defaults
from stepcheck_spec.rules.base import count

if TYPE_CHECKING:
    from stepcheck_adapters.vllm.serving.line import Deployment

FORMAT = 1


@click.command()
@click.argument("line", nargs=-1, required=True)
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    callback=finite,
    default=20,
    help="Seconds to search for, after the known defects have been tried.",
)
@click.option("--seed", default=0, help="For that search.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each defect's scenario.")
def audit(line: tuple[str, ...], seconds: float, seed: int, as_json: bool) -> None:
    """Say whether `-- vllm serve MODEL FLAGS...` has a scheduler defect. It starts no server."""
    with importing("vllm", "0.35.0"):
        serving = import_module("stepcheck_adapters.vllm.serving.line")
    try:
        deployment = serving.read_line(line)
    except ValueError as error:
        raise InputError(str(error)) from error
    target = Target.named(deployment.engine, Path.cwd())
    deployment = _accepted(deployment, target)
    verdict = run_audit(Trials(target, deployment), serving.OFF_BY_FLAG, seconds, seed)
    if not verdict.scenarios:
        raise InputError("no scenario could be played at these sizes, so there is no verdict")
    version = next(each.version for each in target.origins if each.name == "vllm")
    if as_json:
        click.echo(json.dumps(_as_json(deployment, verdict, version)))
    else:
        click.echo(printable("\n".join(_as_text(deployment, verdict, version))))
    sys.exit(bool(verdict.defects))


def _accepted(deployment: "Deployment", target: Target) -> "Deployment":
    """Without the options that nothing would act on. Raises if vLLM would not start."""
    config = deployment.config
    fitted = target.fit(config)
    wanted = evolve(config, options=fitted.options, caches=fitted.caches)
    if not deployment.has_a_known_pool:
        wanted = evolve(wanted, num_blocks=fitted.num_blocks)
    if changes := list(config_changes(wanted, fitted)):
        raise InputError(f"vLLM would not start with this line, which needs {', '.join(changes)}")
    unknown = [
        f"the setting {name}" for name in config.options if name not in target.profile.options
    ]
    return evolve(deployment, config=fitted, unchecked=(*deployment.unchecked, *unknown))


def _as_json(deployment: "Deployment", verdict: Verdict, version: str) -> dict[str, object]:
    defects = [
        asdict(each, recurse=False) | {"scenario": scenario_file.to_json(each.scenario)}
        for each in verdict.defects
    ]
    return {
        "format": FORMAT,
        "vllm": version,
        "engine": deployment.engine,
        "affected": bool(defects),
        "defects": defects,
        "not_reached": verdict.not_reached,
        "unchecked": deployment.unchecked,
        "assumed": deployment.assumed,
        "config": without_defaults(deployment.config),
        "scenarios": verdict.scenarios,
    }


def _as_text(deployment: "Deployment", verdict: Verdict, version: str) -> Iterator[str]:
    found = (
        f"Affected by {count(len(verdict.defects), 'defect')}"
        if verdict.defects
        else "Nothing found"
    )
    yield f"{found} in vLLM {version}, in {count(verdict.scenarios, 'scenario')} under these flags."
    for defect in verdict.defects:
        yield f"\n{defect.rule}: {defect.reason} ({defect.name or 'not a listed defect'})"
        yield f"  Deciding flags: {', '.join(defect.deciding_flags) or 'none'}"
        yield f"  Set off by: {'; '.join(defect.traffic)}"
        yield f"  Avoided by: {defect.avoided_by or 'no single flag that was tried'}"
    notes = {
        "Unchecked, though it bears on scheduling": deployment.unchecked,
        "Its settings are on, but it did not show at these sizes": verdict.not_reached,
        "Assumed": deployment.assumed,
    }
    for title, entries in notes.items():
        yield from [f"\n{title}:", *(f"  {entry}" for entry in entries)] if entries else ()
