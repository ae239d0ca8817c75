"""Scenarios that follow up a moment at once, because its harm would otherwise stay hidden.

When a request gives up its blocks, it may leave them wrongly cached. Nothing shows until someone
hits them, and in a tight pool they are soon overwritten. A random mutation seldom sends the right
prompt in time, so the search sends it on purpose.
"""

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.generators.mutate import apply, clear_the_stage
from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.mutant import Moment, Mutant
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_ODDS_OF_A_RESET_FIRST = 0.25
_LARGEST_CHUNK, _CHUNKS = 8, (3, 5)
_LITTLE_ONES, _THEIR_MAX_TOKENS = (1, 4), (2, 4)
_FEWEST_SEATS = 3
_MOSTLY = 0.9


def read_back(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    """The same run up to the moment, and then only a read of what the moment left in the cache."""
    return apply(target, choices, scenario, moment, [clear_the_stage, _send_the_focus_again])


def ambush(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    """Under limits that have split a prompt, make the pool run out between its chunks."""
    return apply(target, choices, scenario, moment, [_ambush])


def _send_the_focus_again(mutant: Mutant) -> None:
    """With all the tokens that it could have had, so that every block it left is looked up."""
    choices, focus = mutant.choices, mutant.requests[mutant.focus]
    answer = model.continuation(focus.namespace, focus.prompt, focus.max_tokens + 1)
    longest = max(1, mutant.engine.largest_request(mutant.config) - 1)
    arrives = mutant.moment.step + choices.between(1, 2)
    if mutant.engine.has(Feature.CACHE_RESET) and choices.chance(_ODDS_OF_A_RESET_FIRST):
        mutant.actions["cache_resets"].append(arrives)
        arrives += 1
    prompt = (focus.prompt + answer)[:longest]
    mutant.requests.append(evolve(focus, prompt=prompt, max_tokens=1, arrives=arrives, aborts=None))


def _ambush(mutant: Mutant) -> None:
    """A prompt of several chunks fills the pool alone, while urgent little ones come and go."""
    choices, config = mutant.choices, mutant.config
    size = choices.pick((config.block_size, 1, 2))
    chunk = min(mutant.moment.tokens, config.max_batch_tokens, _LARGEST_CHUNK)
    length = choices.between(*_CHUNKS) * max(2, choices.smallish(2, chunk)) + choices.below(3)
    mutant.configure(
        block_size=size,
        num_blocks=-(-(length + 1) // size) + choices.pick((0, 0, 1)),
        max_model_len=length + 1,
        max_batch_requests=max(_FEWEST_SEATS, config.max_batch_requests),
        prefix_cache=choices.chance(_MOSTLY),
        priority=choices.chance(_MOSTLY),
        ranks=1,
    )
    urgency = 1 if mutant.config.priority else 0
    mutant.requests = [ScriptedRequest("", private_prompt(0, length), 1, priority=urgency)]
    mutant.keep_actions_until(-1)
    arrives = 0
    for serial in range(1, 1 + choices.between(*_LITTLE_ONES)):
        arrives += choices.between(1, 2)
        prompt = private_prompt(serial, choices.between(1, size))
        max_tokens = choices.between(*_THEIR_MAX_TOKENS)
        mutant.requests.append(ScriptedRequest("", prompt, max_tokens, arrives=arrives))
