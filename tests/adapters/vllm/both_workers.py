"""Plays scenarios with the stand-in worker and with vLLM's real runner, and compares each row."""

import json

from stepcheck_adapters.vllm_real_runner import VLLMRealRunner

# isort: split
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_adapters.vllm import VLLM
from stepcheck_spec.events import Ran
from stepcheck_spec.records import TOKEN_IDS
from tests.events import Events


def rows(engine, scenario):
    """The real runner sorts its rows, and pads with zeros."""
    events = Events()
    violation = play(engine, scenario, events).violation
    return violation and violation.code, [
        sorted(
            (
                row.request_id,
                row.start,
                row.blocks,
                [each in TOKEN_IDS and each for each in row.tokens],
            )
            for row in ran.batch.rows
        )
        for ran in events.of(Ran)
    ]


target, choices, compared = Target("real", VLLMRealRunner), Choices(0), 0
for features in (["drafts", "overlap"], ["drafts", "prefix_cache"], ["abort", "priority"]) * 5:
    shape = Shape(load=loads.CONTENDED, on=features, off=["data_parallel"])
    scenario = generate(target, choices, shape)
    ours, real = rows(VLLM, scenario), rows(VLLMRealRunner, scenario)
    assert ours == real, (scenario, ours, real)
    compared += sum(map(len, ours[1]))
print(json.dumps({"rows": compared}))
