"""Each family gives transformers' greedy tokens, far past its window and under pressure."""

import copy

import pytest
import torch
from attrs import evolve

from stepcheck_reference import Scheduler
from stepcheck_reference.torch import load_model
from tests.reference.torch.checkpoints import GEMMA, YARN, edit, load_peer, save
from tests.reference.torch.support import TIGHT, Watched, serve, workload

CONFIG = evolve(TIGHT, num_blocks=20, max_model_len=80)
PENALTIES = {"repetition_penalty": 1.6, "suppress_tokens": [7, 21, 30, 44, 9000]}
FAMILIES = {
    "qwen3 with yarn": ({"family": "qwen3", "head_dim": 8, "rope_parameters": YARN}, {}),
    "mistral": ({"family": "mistral", "sliding_window": 5}, {}),
    "gemma3": (GEMMA, {}),
    "gemma3 with penalties": (GEMMA, PENALTIES),
}


def greedy(peer, request):
    prompt = torch.tensor([request.prompt])
    options = {"max_new_tokens": request.max_tokens, "do_sample": False, "eos_token_id": None}
    tokens = peer.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return tokens[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_fp32_equals_transformers(tmp_path, name):
    settings, generation = FAMILIES[name]
    save(tmp_path, **copy.deepcopy(settings), tie_word_embeddings=False)
    edit(tmp_path / "generation_config.json", **generation)
    model, peer = load_model(tmp_path, dtype=torch.float32), load_peer(tmp_path)
    requests = [evolve(each, prompt=(*range(30, 49), *each.prompt)) for each in workload(6)]
    expected = {request.id: greedy(peer, request) for request in requests}
    assert len({token for tokens in expected.values() for token in tokens}) > 10

    for drafts in 0, 2:
        config = evolve(CONFIG, overlap=1, draft_tokens=drafts)
        executor = Watched(model, config)
        assert serve(Scheduler(config, executor), requests) == expected
        assert executor.saw("preemption", "chunking", "sharing"), executor.seen
