"""A trained model gives the tokens that transformers gives, with every feature at work."""

import pytest
import torch
from attrs import evolve
from huggingface_hub import constants, try_to_load_from_cache

from stepcheck_reference import Scheduler
from stepcheck_reference.torch import load_model
from stepcheck_spec.records import Config, Request
from tests.reference.torch.support import Watched, serve

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING = "Here are some notes that a student wrote down in class today.\n"
PROMPTS = [
    OPENING + "The capital of France is Paris. The capital of Italy is Rome. The capital of",
    OPENING + "Water boils at",
    "def add(a, b):\n    return a + b\n\n\ndef subtract(",
    OPENING + "red, green, blue, red, green, blue, red,",
]
MAX_TOKENS = 16
CONFIG = Config(
    max_batch_tokens=16,
    max_batch_requests=4,
    block_size=4,
    num_blocks=23,
    max_model_len=64,
    chunked_prefill=True,
    prefix_cache=True,
    overlap=1,
)

pytestmark = pytest.mark.skipif(
    constants.HF_HUB_OFFLINE and not try_to_load_from_cache(MODEL, "model.safetensors"),
    reason=f"HF_HUB_OFFLINE is set, and {MODEL} is not cached",
)


def generate_with_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    rows = peer.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False, eos_token_id=None)
    return tokenizer(PROMPTS).input_ids, rows[:, -MAX_TOKENS:].tolist()


def test_greedy_fp32_equals_transformers():
    model = load_model(MODEL, dtype=torch.float32)
    prompts, expected = generate_with_transformers(model.folder)
    requests = [Request(str(number), prompt, MAX_TOKENS) for number, prompt in enumerate(prompts)]
    for drafts, events in (3, ["accepted drafts", "rejected drafts"]), (0, ["stand-ins"]):
        config = evolve(CONFIG, draft_tokens=drafts)
        executor = Watched(model, config)
        assert list(serve(Scheduler(config, executor), requests).values()) == expected
        assert executor.saw("preemption", "chunking", "sharing", "overlap", *events), executor.seen
