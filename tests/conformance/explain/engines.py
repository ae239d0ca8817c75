"""The reference, with less to say or with a fault."""

import json

from attrs import evolve

from stepcheck import Step
from stepcheck_adapters.reference import Reference, StaticReference


class Silent(Reference):
    def step(self):
        return Step(super().step().outputs)


class SilentStatic(StaticReference):
    def step(self):
        return Step(super().step().outputs)


class Vague(Reference):
    def step(self):
        step = super().step()
        return evolve(step, excluded={id: why.reason for id, why in step.excluded.items()})


class Greedy(Reference):
    """It has one token more than the budget."""

    def __init__(self, config, executor):
        super().__init__(evolve(config, max_batch_tokens=config.max_batch_tokens + 1), executor)


def write_scenario(path, requests, **changes):
    config = {
        "max_batch_tokens": 8,
        "max_batch_requests": 3,
        "block_size": 4,
        "num_blocks": 12,
        "max_model_len": 32,
    }
    path.write_text(json.dumps({"format": 1, "config": config | changes, "requests": requests}))
    return path
