"""An exported script fails on the vLLM that has the bug, and passes once that is mended.

Importing vLLM is slow, so all scripts but one run in forks of this process.
"""

import inspect
import multiprocessing
import re
import subprocess
import sys
import traceback
from importlib.metadata import version

import pytest
from attrs import evolve
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor

from stepcheck.cli import export as command
from stepcheck.engines.target import Target
from stepcheck.export import facts
from stepcheck.export.script import write
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.scenarios import loads, scenario_file
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.live import is_in_release
from stepcheck_adapters import defects, patches
from stepcheck_adapters.origins import origins_of
from stepcheck_adapters.vllm import VLLM
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_spec.rules.base import Violation
from tests.adapters.vllm.support import crowd
from tests.command import stepcheck
from tests.events import Events
from tests.project import CHECKOUT

LIVE = [each for each in VLLM.profile.known if is_in_release(each, origins_of(VLLM))]
PAGE = (CHECKOUT / "docs/how-to/export.md").read_text()
REFUSED = re.findall(r"`(vllm-[\w.-]+)\.json`", PAGE.partition("## What is refused")[2])
UNWRITTEN = defects.FOLDER / "vllm-0.35.0-unwritten-prefix-hit.json"
on_the_newest = pytest.mark.skipif(version("vllm") != "0.35.0", reason="it uses a defect of 0.35.0")


def run(script, before=lambda: None):
    """The exit status and the last words of the script, in a fork in which `before` has run."""
    context = multiprocessing.get_context("fork")
    words = context.SimpleQueue()

    def inside():
        before()
        try:
            exec(compile(script, "script", "exec"), {"__name__": "__main__"})
        except SystemExit as exit:
            words.put((1, exit.code) if exit.code else (0, ""))
        except Exception:
            words.put((2, traceback.format_exc()))
        else:
            words.put((0, ""))

    process = context.Process(target=inside)
    process.start()
    process.join()
    assert process.exitcode == 0
    return words.get()


@pytest.fixture
def export(monkeypatch):
    monkeypatch.setattr(command, "run_script", lambda text, python: run(text))
    return lambda file, *flags: stepcheck("export", file, "--engine=vllm", *flags)


def demand_more_blocks(more):
    plan = EngineCore._initialize_kv_caches

    def planning(core, made):
        made.cache_config.num_gpu_blocks_override -= more
        plan(core, made)
        made.cache_config.num_gpu_blocks_override += more
        return plan(core, made)

    EngineCore._initialize_kv_caches = planning


def refuse_items_over_the_budget():
    from vllm.exceptions import VLLMValidationError

    validate = InputProcessor._validate_model_input

    def validating(front_end, prompt, kind):
        validate(front_end, prompt, kind)
        if any(p.length > front_end.mm_encoder_budget for p in prompt["mm_placeholders"]["image"]):
            raise VLLMValidationError("an item exceeds the budget")

    InputProcessor._validate_model_input = validating


def cure_in_vllm(known):
    """A cure that is a refusal stands in the adapter, so here it is put inside vLLM."""
    if hasattr(known.cure, "patches"):
        return lambda: [patches.apply(each) for each in known.cure.patches]
    scenario = scenario_file.load(known.scenario)
    if any(each.media for each in scenario.requests):
        return refuse_items_over_the_budget
    demand = inspect.getclosurevars(known.cure.largest_request).nonlocals["more"]
    return lambda: demand_more_blocks(demand(scenario.config))


@pytest.mark.parametrize("known", LIVE, ids=lambda known: known.scenario.stem)
def test_a_finding_fails_until_it_is_cured_or_is_refused_by_name(export, known):
    result = export(known.scenario)
    if known.scenario.stem in REFUSED:
        assert (result.exit_code, result.stdout) == (2, "")
        assert f"{known.scenario.name} cannot be exported" in result.stderr
        assert "its script" not in result.stderr
        return
    assert result.exit_code == 0, result.output
    assert "stepcheck" not in result.stdout
    assert run(result.stdout)[0] == 1
    assert run(result.stdout, cure_in_vllm(known)) == (0, "")


def loosen(**more):
    def bug(monkeypatch):
        start = Scheduler.__init__

        def starting(self, *args, **kwargs):
            start(self, *args, **kwargs)
            for owner in self, self.scheduler_config:
                for name in more.keys() & vars(owner).keys():
                    if getattr(owner, name) is not None:
                        setattr(owner, name, getattr(owner, name) + more[name])

        monkeypatch.setattr(Scheduler, "__init__", starting)

    return bug


def leak_on_abort(monkeypatch):
    free = KVCacheManager.free
    leaking = lambda self, request: "ABORT" in request.status.name or free(self, request)  # noqa: E731
    monkeypatch.setattr(KVCacheManager, "free", leaking)


def forget_the_salt(monkeypatch):
    add = Scheduler.add_request

    def adding(self, request):
        request.cache_salt, request.block_hashes = None, []
        request.update_block_hashes()
        add(self, request)

    monkeypatch.setattr(Scheduler, "add_request", adding)


def each_request(scenario, **changes):
    requests = [
        evolve(each, **{name: values[at] for name, values in changes.items()})
        for at, each in enumerate(scenario.requests)
    ]
    return evolve(scenario, requests=requests)


BUSY = {"overlap": 1, "draft_tokens": 2, "prefix_cache": True}
NEW_BUGS = {
    "max_num_batched_tokens is 3": (
        loosen(max_num_scheduled_tokens=1, max_num_batched_tokens=1),
        crowd(max_batch_tokens=3),
    ),
    "cannot finish": (leak_on_abort, each_request(crowd(), aborts=[2, None, None])),
    "blocks are not free": (
        leak_on_abort,
        each_request(crowd(num_blocks=40), aborts=[9, 9, 9], arrives=[0, 1, 2]),
    ),
    "KV of other tokens": (
        forget_the_salt,
        evolve(each_request(crowd(**BUSY), namespace=["x", "y'\n", None]), cache_resets=[0]),
    ),
    "up to its stop": (loosen(max_model_len=-8), crowd(num_blocks=40)),
}


@pytest.mark.parametrize("words", NEW_BUGS)
def test_a_bug_that_nobody_has_listed_is_exported(export, tmp_path, words):
    bug, scenario = NEW_BUGS[words]
    scenario_file.save(tmp_path / "new.json", scenario)
    with pytest.MonkeyPatch.context() as monkeypatch:
        bug(monkeypatch)
        result = export(tmp_path / "new.json")
        assert result.exit_code == 0, result.output
        status, said = run(result.stdout)
    assert status == 1 and words in said
    assert run(result.stdout) == (0, "")


def test_scripts_of_generated_runs_that_conform_raise_no_alarm():
    target, choices, played = Target("vllm", VLLM), Choices("export"), 0
    off = {"soak", "pause", "data_parallel", *CACHE_FEATURES}
    for code in ["kv-integrity/foreign"] * 12 + ["output/sampled", "reclaim/blocks"] * 4:
        shape = Shape(
            on={"prefix_cache", "chunked_prefill"}, off=off, load=choices.pick(loads.SMALL)
        )
        scenario, events = generate(target, choices, shape), Events()
        if play(VLLM, scenario, events).violation is None:
            claim = Violation(*code.split("/"), 0, "")
            assert run(write("vLLM", scenario.config, events.seen, claim)) == (0, "")
            played += 1
    assert played >= 15


@on_the_newest
def test_a_script_that_does_not_fail_is_not_shown(export, monkeypatch):
    monkeypatch.setitem(facts.BY_CLAUSE, "kv-integrity/unwritten", facts.Fact.SEATS)
    result = export(UNWRITTEN)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "its script does not show kv-integrity/unwritten" in result.stderr


def test_what_cannot_be_exported_says_why(export, tmp_path):
    scenario_file.save(tmp_path / "fine.json", crowd())
    assert "breaks no rule on vLLM" in export(tmp_path / "fine.json").stderr
    assert (
        "needs a KV connector" in export(defects.FOLDER / "vllm-0.35.0-push-abort-leak.json").stderr
    )
    assert "must be vllm" in export(UNWRITTEN, "--engine=reference").stderr


@on_the_newest
def test_the_issue_has_flags_that_vllm_takes_and_a_script_that_runs_alone(export, monkeypatch):
    report = export(UNWRITTEN, "--issue").stdout
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", report, re.S))
    assert f"vLLM {version('vllm')}" in report
    assert "kv-integrity broken at step 3" in blocks["text"]
    monkeypatch.setattr(current_platform, "device_type", "cpu")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = parser.parse_args(blocks["sh"].replace("\\", "").split()[3:])
    assert (flags.scheduling_policy, flags.long_prefill_token_threshold) == ("priority", 2)

    monkeypatch.undo()
    ours = "stepcheck", "stepcheck_adapters", "stepcheck_spec"
    without_us = f"import sys; sys.modules.update(dict.fromkeys({ours}))\n"
    status, said = command.run_script(without_us + blocks["python"], sys.executable)
    assert status == 1 and said in report and said in PAGE


@on_the_newest
def test_a_script_that_does_not_fit_the_installed_vllm_exits_with_2(export):
    script = export(UNWRITTEN).stdout
    assert script
    no_torch = "import sys; sys.modules['torch'] = None\n"
    assert subprocess.run([sys.executable, "-c", no_torch + script]).returncode == 2
