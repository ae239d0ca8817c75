"""A third party's scheduler gets what it needs from the hooks, or is told which one it lacks."""

import os
import re
from dataclasses import dataclass, fields
from importlib.metadata import EntryPoint, EntryPoints
from importlib.util import find_spec

import pytest
from attrs import evolve
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters import defects, vllm_platforms
from stepcheck_adapters.vllm import VLLM
from stepcheck_spec.errors import AdapterError
from tests.adapters.vllm.support import crowd, with_scheduler
from tests.project import CHECKOUT


@dataclass
class OwnOutput(ModelRunnerOutput):
    tokens: int = 0


class Demanding(Scheduler):
    def __init__(self, *args, vllm_config, **kwargs):
        super().__init__(*args, vllm_config=vllm_config, **kwargs)
        vllm_config.additional_config["vendor"].pop("once")
        assert vllm_config.cache_config.is_prepared
        assert self.scheduler_config.async_scheduling == isinstance(self, AsyncScheduler)

    def update_from_output(self, plan, result):
        assert result.tokens == plan.total_num_scheduled_tokens
        return super().update_from_output(plan, result)


class AsyncDemanding(AsyncScheduler, Demanding):
    pass


class Vendor(VLLM):
    scheduler_cls = Demanding
    async_scheduler_cls = f"{__name__}.AsyncDemanding"
    additional_config = {"vendor": {"once": True}}  # noqa: RUF012

    def configure(self, vllm_config):
        vllm_config.cache_config.is_prepared = True

    def runner_output(self, output, plan, rows):
        values = {each.name: getattr(output, each.name) for each in fields(output)}
        return OwnOutput(**values, tokens=sum(len(row.tokens) for row in rows))


@pytest.mark.parametrize("changes", [{}, {"overlap": 1}, {"ranks": 2}])
def test_a_class_that_needs_every_hook_conforms(changes):
    assert play(Vendor, crowd(**changes)).violation is None


@pytest.mark.parametrize(
    "hook", ["async_scheduler_cls", "additional_config", "configure", "runner_output"]
)
def test_the_set_up_error_names_the_hook_that_is_missing(hook):
    engine = type("Lacking", (Vendor,), {hook: getattr(VLLM, hook)})
    with pytest.raises(AdapterError, match="Lacking cannot start") as error:
        play(engine, crowd(overlap=1))
    named = re.findall(r"`(\w+)`", str(error.value))
    assert next(each for each in named if each != "scheduler_cls") == hook


def test_a_class_that_cannot_be_imported_is_a_set_up_error():
    with pytest.raises(AdapterError, match=r"no_such_vendor.*`scheduler_cls`"):
        play(with_scheduler("no_such_vendor.Scheduler"), crowd())


@pytest.mark.parametrize("hook", [lambda *_: None, lambda *_: 1 / 0])
def test_a_fault_in_a_hook_is_not_the_scheduler_s(hook):
    with pytest.raises(AdapterError, match=r"runner_output\(\)"):
        play(type("Faulty", (VLLM,), {"runner_output": hook}), crowd())


def test_a_class_that_starts_and_later_trips_over_an_output_has_crashed():
    class Trips(Scheduler):
        def update_from_output(self, plan, result):
            assert len(result.req_ids) < 2
            return super().update_from_output(plan, result)

    assert play(with_scheduler(Trips), crowd()).violation.rule == "no-crash"


@pytest.mark.parametrize(("chosen", "expected"), [(None, "tracer"), ("chip", "chip")])
def test_a_platform_s_package_is_left_out_unless_the_user_has_chosen(monkeypatch, chosen, expected):
    installed = EntryPoints(
        [
            EntryPoint("chip", "vendor:register", "vllm.platform_plugins"),
            EntryPoint("chip_models", "vendor.models:register", "vllm.general_plugins"),
            EntryPoint("tracer", "other:register", "vllm.general_plugins"),
        ]
    )
    monkeypatch.setattr(vllm_platforms, "entry_points", installed.select)
    monkeypatch.setattr(os, "environ", {"VLLM_PLUGINS": chosen} if chosen else {})
    vllm_platforms.leave_platforms_out()
    assert os.environ["VLLM_PLUGINS"] == expected


@pytest.mark.skipif(not find_spec("sendnn_inference"), reason="needs sendnn-inference")
def test_the_how_to_shows_the_leak_and_returning_the_reservation_mends_it(tmp_path):
    page = (CHECKOUT / "docs/how-to/plug-in.md").read_text()
    (tmp_path / "spyre.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    spyre = find_engine("spyre.py:Spyre", tmp_path)
    leak = scenario_file.load(defects.FOLDER / re.search(r"defects/(\S+)", page)[1])
    assert Target("spyre", spyre).objection(leak) is None
    assert play(spyre, leak).violation.code == "progress/stall"
    in_flight = evolve(leak.config, options={"abort_during_forward": True})
    assert play(spyre, evolve(leak, config=in_flight)).violation is None

    from sendnn_inference.v1.core.scheduler import ChunkedPrefillSpyreScheduler

    class Mended(ChunkedPrefillSpyreScheduler):
        def finish_requests(self, *arguments):
            ended = super().finish_requests(*arguments)
            for request in ended:
                self.total_reserved_blocks -= self.reserved_blocks.pop(request.request_id, 0)
            return ended

    assert play(type("Cured", (spyre,), {"scheduler_cls": Mended}), leak).violation is None
    with pytest.raises(AdapterError, match="Override `runner_output`"):
        play(type("Bare", (spyre,), {"runner_output": VLLM.runner_output}), leak)
