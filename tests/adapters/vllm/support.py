from attrs import evolve

from stepcheck import Config, Scenario, ScriptedRequest
from stepcheck.run.runner import play
from stepcheck_adapters.vllm import VLLM
from tests.events import Events

TIGHT = Config(8, 3, block_size=2, num_blocks=10, max_model_len=20, chunked_prefill=True)


def crowd(**changes):
    """Three requests with one prompt, which together outgrow the pool."""
    requests = [
        ScriptedRequest(id, [5, 6, 7, 8, 9], 12, priority=-index, arrives=index)
        for index, id in enumerate("abc")
    ]
    return Scenario(VLLM.fit(evolve(TIGHT, **changes)), requests)


def conforming(scenario):
    events = Events()
    assert play(VLLM, scenario, events).violation is None
    return events


def with_scheduler(scheduler):
    return type("Custom", (VLLM,), {"scheduler_cls": scheduler})
