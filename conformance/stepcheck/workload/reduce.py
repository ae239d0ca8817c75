"""Cuts a workload's violation down to a small scenario, in bounded time."""

import time
from collections.abc import Iterator, Mapping

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.search.harness import Harness
from stepcheck.search.reproducer import Reducer
from stepcheck.workload.simulation import Setup
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_SECONDS = 20
_SCALES = 256, 16, 1
_MOST_ROWS = 100_000
_MOST_TOKENS = scenario_file.MAX_TOKENS // 2


def reduce(
    target: Target, setup: Setup, violation: Violation, submitted_at: Mapping[int, int]
) -> Finding | None:
    """Play ever more of the latest requests, in miniature first, until the rule breaks again."""
    deadline = time.monotonic() + _SECONDS
    with Sandbox(target.engine) as sandbox:
        harness = Harness(target, sandbox)
        for scale in _SCALES:
            for scenario in _excerpts(setup, violation, submitted_at, scale):
                if time.monotonic() > deadline:
                    return None
                for played in harness.play(target.adapt(scenario)):
                    if played.new and played.new[0].violation.rule == violation.rule:
                        return Reducer(harness, sandbox).reproducer(played.new[0])
    return None


def _excerpts(
    setup: Setup, violation: Violation, submitted_at: Mapping[int, int], scale: int
) -> Iterator[Scenario]:
    workload, sent = setup.workload, list(submitted_at)
    named = {int(id) for id in violation.requests[:4] if str(id).isdecimal()} & {*sent}
    latest = 1
    while latest < 2 * len(sent):
        chosen = sorted(named.union(sent[-latest:]), key=lambda at: (submitted_at[at], at))
        rows, tokens = (
            each[chosen].sum() // scale for each in (workload.outputs, workload.prompts)
        )
        steps = (submitted_at[sent[-1]] - submitted_at[chosen[0]]) // scale
        too_many = len(chosen) > scenario_file.MAX_REQUESTS
        if too_many or rows + steps > _MOST_ROWS or tokens > _MOST_TOKENS:
            return
        requests = [
            _scaled_request(setup, index, submitted_at[index] - submitted_at[chosen[0]], scale)
            for index in chosen
        ]
        yield Scenario(_scaled_config(setup.config, scale), requests)
        latest *= 2


def _scaled_request(setup: Setup, index: int, arrives: int, scale: int) -> ScriptedRequest:
    """Every `scale`-th token, so that prompts share what they shared before."""
    request = setup.workload.request(index, setup.config.ranks)
    prompt, max_tokens = request.prompt[::scale], _scaled(request.max_tokens, scale)
    return ScriptedRequest(
        request.id, prompt, max_tokens, rank=request.rank, arrives=arrives // scale
    )


def _scaled_config(config: Config, scale: int) -> Config:
    block_size = _scaled(config.block_size, scale)
    return evolve(
        config,
        max_batch_tokens=_scaled(config.max_batch_tokens, scale),
        block_size=block_size,
        num_blocks=_scaled(config.num_blocks * config.block_size, scale * block_size),
        max_model_len=_scaled(config.max_model_len, scale) + (scale > 1),
    )


def _scaled(length: int, scale: int) -> int:
    return -(-length // scale)
