"""Each family gives transformers' greedy tokens, far past its window and under pressure."""

import copy

import pytest
import torch
from attrs import evolve

from stepcheck_reference import Mixed, Scheduler
from stepcheck_reference.torch import load_model
from stepcheck_spec.cache_records import Cache
from tests.reference.torch.checkpoints import GEMMA, YARN, edit, greedy, load_peer, save
from tests.reference.torch.support import TIGHT, Watched, serve, workload

CONFIG = evolve(TIGHT, num_blocks=40, max_model_len=80)
PENALTIES = {"repetition_penalty": 1.6, "suppress_tokens": [7, 21, 30, 44, 9000]}
FULL, WINDOW = Cache(), Cache(kind="window", span=6)
OWN_POOL = [FULL, evolve(WINDOW, num_blocks=30, block_size=3)]
SHARED_POOL = [evolve(FULL, block_size=8), WINDOW]
FAMILIES = {
    "qwen3 with yarn": ({"family": "qwen3", "head_dim": 8, "rope_parameters": YARN}, {}, [[], []]),
    "mistral": ({"family": "mistral", "sliding_window": 6}, {}, [[WINDOW], [], [WINDOW]]),
    "gemma3": (GEMMA, {}, [OWN_POOL, [], SHARED_POOL]),
    "gemma3 with penalties": (GEMMA, PENALTIES, [SHARED_POOL, [], OWN_POOL]),
}
"""Settings, generation settings, and the caches to run on with 0, 1 and 2 drafts."""


class Preempting:
    """A window cache seldom runs short by itself, so this takes back a request now and then."""

    steps = 0

    def select(self, plan, group):
        self.steps += 1
        if self.steps % 7 == 0 and plan.queues.running:
            plan.queues.preempt(plan.queues.running[-1])
        return Mixed().select(plan, group)


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_fp32_equals_transformers(tmp_path, name):
    settings, generation, caches = FAMILIES[name]
    save(tmp_path, **copy.deepcopy(settings), tie_word_embeddings=False)
    edit(tmp_path / "generation_config.json", **generation)
    model, peer = load_model(tmp_path, dtype=torch.float32), load_peer(tmp_path)
    requests = [evolve(each, prompt=(*range(30, 49), *each.prompt)) for each in workload(6)]
    expected = {
        request.id: greedy(peer, request.prompt, request.max_tokens) for request in requests
    }
    assert len({token for tokens in expected.values() for token in tokens}) > 10

    for drafts, layout in enumerate(caches):
        config = evolve(CONFIG, overlap=1, draft_tokens=drafts, caches=layout)
        executor = Watched(model, config)
        assert serve(Scheduler(config, executor, policy=Preempting()), requests) == expected
        assert executor.saw("preemption", "chunking", "sharing"), executor.seen
        assert executor.saw("released blocks") == bool(layout)
