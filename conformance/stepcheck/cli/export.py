"""`stepcheck export`: a failure of vLLM, as a script that needs nothing of ours."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from stepcheck.cli.options import engine_options
from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.export import facts, issue, script
from stepcheck.files.errors import InputError, printable
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.edits import with_config
from stepcheck_spec.events import Event
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario

_SECONDS_TO_RUN = 600
_LATE_ARRIVALS = "arrive_during_forward"
_FOLDERS = re.compile(r'(?<=File ")[^"]*/(?=(?:vllm|stepcheck_adapters)/)')
"""A traceback's paths would tell the public of the user's machine."""


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@engine_options
@click.option("--issue", "as_issue", is_flag=True, help="Print a Markdown report around it.")
def export(file: Path, engine: str, python: str | None, as_issue: bool) -> None:
    """Print a script that shows the failure in FILE, and needs only vLLM."""

    def refusal(reason: str) -> InputError:
        return InputError(f"{file} cannot be exported: {reason}")

    scenario = scenario_file.load(file)
    if reason := facts.unplayable(scenario):
        raise refusal(reason)
    if engine != "vllm":
        raise refusal("a script builds vLLM's own scheduler, so the engine must be vllm")
    target = Target.named(engine, Path.cwd(), python)
    if objection := target.objection(scenario):
        raise InputError(f"{target.name} cannot take {file} as it is: {objection}")
    version = next((each.version for each in target.origins if each.name == "vllm"), "")
    release = f"vLLM {version}".rstrip()
    violation, events = _trace(target, scenario)
    if not violation:
        raise refusal(f"it breaks no rule on {release}")
    if reason := facts.unassertable(scenario, violation):
        raise refusal(reason)
    if scenario.config.options.get(_LATE_ARRIVALS):
        options = {**scenario.config.options, _LATE_ARRIVALS: False}
        scenario, code = with_config(scenario, options=options), violation.code
        violation, events = _trace(target, scenario)
        if not violation or violation.code != code:
            raise refusal(f"it needs the option {_LATE_ARRIVALS}")
    text = script.write(release, scenario.config, events, violation)
    status, said = run_script(text, python or sys.executable)
    if status != 1 or not said.startswith("BUG"):
        raise refusal(f"its script does not show {violation.code}. It said: {said}")
    if as_issue:
        told = _FOLDERS.sub("", story.tell(violation, scenario.config, events))
        text = issue.write(release, scenario.config, violation, told, text, printable(said))
    click.echo(text, nl=False)


def run_script(text: str, python: str) -> tuple[int, str]:
    """Its exit status and its last words. No script is shown that has not been seen to fail."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reproduce.py")
        path.write_text(text, encoding="utf-8")
        try:
            run = subprocess.run(
                [python, path], capture_output=True, text=True, timeout=_SECONDS_TO_RUN
            )
        except subprocess.TimeoutExpired:
            return 2, f"nothing within {_SECONDS_TO_RUN} s"
    lines = (run.stderr if run.returncode else run.stdout).splitlines() or ["nothing"]
    return run.returncode, next((line for line in lines if line.startswith("BUG")), lines[-1])


def _trace(target: Target, scenario: Scenario) -> tuple[Violation | None, list[Event]]:
    with Sandbox(target.engine) as sandbox:
        outcome, events = sandbox.trace(scenario)
    return outcome.violation, events
