"""Bugs to plant in the example engine, as class bodies, and scenarios that show them."""

import json

LEAKS_ON_ABORT = """
def abort(self, request_id):
    self.sequences.pop(request_id, None)
"""
LEAKS_ON_A_STOP_TOKEN = """
def release(self, sequence):
    if sequence.tokens[-1] == sequence.request.stop_token:
        sequence.blocks = sequence.blocks[1:]
    super().release(sequence)
"""
ABORTS = "lambda scenario: any(each.aborts is not None for each in scenario.requests)"


def scenario(*requests, **config):
    limits = {"max_batch_tokens": 8, "max_batch_requests": 2, "block_size": 1, "num_blocks": 8}
    named = [{"id": id, **request} for id, request in zip("abcdef", requests, strict=False)]
    return json.dumps(
        {"format": 1, "config": limits | {"max_model_len": 8} | config, "requests": named}
    )


AN_ABORT = scenario({"prompt": 1, "max_tokens": 2, "aborts": 1})
ONE_REQUEST = scenario({"prompt": 1, "max_tokens": 1})
