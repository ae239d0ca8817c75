"""vLLM with its real connectors, and the template for a vendor's."""

from importlib.metadata import version

import pytest

from benchmarks.faults.notation import STEM, ask, case, comes_back
from stepcheck import check
from stepcheck.cli.scaffold import scaffold
from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.edits import with_config
from tests.events import Events

if version("vllm") != "0.35.0":
    pytest.skip("connectors need vLLM 0.35.0", allow_module_level=True)

from stepcheck_adapters.vllm import VLLMNixl, VLLMOffload
from stepcheck_adapters.vllm.known import transfers

DEFECTS = [(VLLMOffload, known) for known in transfers.OF_OFFLOADING]
DEFECTS += [(VLLMNixl, known) for known in transfers.OF_NIXL]


@pytest.mark.parametrize(
    ("engine", "known"), DEFECTS, ids=[known.scenario.stem for _, known in DEFECTS]
)
def test_each_defect_shows_and_its_cure_mends_it(engine, known):
    scenario = scenario_file.load(known.scenario)
    assert play(engine, scenario).violation.rule == known.rule
    assert check(engine, scenario).known.cure == known.cure


@pytest.mark.parametrize("connector", ["offloading", "simple", "store"])
def test_an_evicted_prefix_comes_back_from_the_host(connector):
    scenario = with_config(comes_back(), options={"connector": connector})
    scenario, events = Target("vllm-offload", VLLMOffload).adapt(scenario), Events()
    assert play(VLLMOffload, scenario, events).violation is None
    assert events.rows(scenario.requests[-1].id)[0].start > 0


@pytest.mark.parametrize("push", [False, True])
def test_a_decoder_does_not_compute_the_prompt_that_it_was_sent(push):
    apart = case(ask(STEM, 2, rank=1, prefill_rank=0), ranks=2, prefill_ranks=1)
    scenario = Target("vllm-nixl", VLLMNixl).adapt(with_config(apart, options={"push": push}))
    events = Events()
    assert play(VLLMNixl, scenario, events).violation is None
    starts = {batch.rank: row.start for batch in reversed(events.batches) for row in batch.rows}
    assert starts[0] == 0
    assert starts[1] >= len(STEM) - 1


def test_the_template_conforms_until_it_offers_blocks_that_are_still_being_saved(tmp_path):
    adapter, *_ = scaffold(tmp_path, "mine", "vllm-connector", None)
    saves = "            self._saving[id] = self._copy("
    source = (tmp_path / adapter).read_text()
    (tmp_path / "racy.py").write_text(
        source.replace(saves, f"            self._index |= places\n{saves}")
    )
    right, racy = (find_engine(name, tmp_path) for name in ("mine", "racy.py:MyEngine"))
    slow_save = case(ask(STEM), ask(STEM, at=4), host_blocks=16, delays=(12,))
    scenario = Target("mine", right).adapt(slow_save)
    assert play(right, scenario).violation is None
    assert play(racy, scenario).violation.rule == "kv-integrity"
