"""Scenarios that follow up a run at once, because a random mutation would seldom think of them.

When a request gives up its blocks, it may leave them wrongly cached. Nothing shows until someone
hits them, and in a tight pool they are soon overwritten. So the search sends the right prompt on
purpose. And a preemption can strike a request in any state, but no scenario can ask for one as it
asks for an abort. So the search brings it about, with rivals and a pool that is too small for all.
"""

from collections.abc import Iterator

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.generators.mutate import apply, clear_the_stage
from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import with_config
from stepcheck.scenarios.mutant import Moment, Mutant
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_ODDS_OF_A_RESET_FIRST = 0.25
_RIVALS, _LATEST_RIVAL, _FIRST_RIVAL_SERIAL = (1, 1, 2), 2, 700
_POOLS_TRIED, _LONGEST_PROMPT = 3, 40
_MOSTLY = 0.85


def read_back(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    """The same run up to the moment, and then only a read of what the moment left in the cache."""
    return apply(target, choices, scenario, moment, [clear_the_stage, _send_the_focus_again])


def preemptions(
    target: Target, choices: Choices, scenario: Scenario, moment: Moment, mid_prompt: bool
) -> Iterator[Scenario]:
    """The focus and its rivals, in pools that each run out at another allocation."""
    mutations = [_make_it_all_prompt] * mid_prompt + [_set_rivals_on_the_focus]
    crowded = apply(target, choices, scenario, moment, mutations)
    for spare in range(_POOLS_TRIED):
        blocks = crowded.config.num_blocks + spare
        yield target.adapt(with_config(crowded, num_blocks=blocks), oversize=False)


def _make_it_all_prompt(mutant: Mutant) -> None:
    """The pool runs out near the end of the focus, which must then still be in its prompt."""
    focus = mutant.requests[mutant.focus]
    prompt = private_prompt(0, len(focus.prompt) * mutant.choices.pick((1, 2)) + focus.max_tokens)
    mutant.edit(mutant.focus, prompt=prompt[:_LONGEST_PROMPT], max_tokens=1)


def _set_rivals_on_the_focus(mutant: Mutant) -> None:
    """They only decode, and so keep growing. It is the least urgent, and fills the pool alone."""
    choices, config, focus = mutant.choices, mutant.config, mutant.requests[mutant.focus]
    length, rivals = len(focus.prompt) + focus.max_tokens, choices.pick(_RIVALS)
    mutant.configure(
        num_blocks=-(-length // config.block_size),
        max_model_len=length,
        max_batch_requests=max(1 + rivals, config.max_batch_requests),
        prefix_cache=choices.chance(_MOSTLY),
        priority=choices.chance(_MOSTLY),
        ranks=1,
        prefill_ranks=0,
    )
    urgency = int(mutant.config.priority)
    mutant.requests = [evolve(focus, arrives=0, aborts=None, rank=0, priority=urgency)]
    mutant.keep_actions_until(-1)
    for serial in range(rivals):
        prompt = private_prompt(_FIRST_RIVAL_SERIAL + serial, choices.between(1, config.block_size))
        arrives = choices.between(0, _LATEST_RIVAL)
        mutant.requests.append(ScriptedRequest("", prompt, length, arrives=arrives))


def _send_the_focus_again(mutant: Mutant) -> None:
    """With all the tokens that it could have had, so that every block it left is looked up.

    With drafts it often decodes on, since its first row may then be the one to meet a limit.
    """
    choices, focus = mutant.choices, mutant.requests[mutant.focus]
    answer = model.continuation(focus.namespace, focus.prompt, focus.max_tokens + 1, focus.media)
    output = max(1, choices.pick((0, mutant.config.draft_tokens, mutant.config.draft_tokens + 1)))
    longest = max(1, mutant.engine.largest_request(mutant.config) - output)
    arrives = mutant.moment.step + choices.between(1, 2)
    if mutant.engine.has(Feature.CACHE_RESET) and choices.chance(_ODDS_OF_A_RESET_FIRST):
        mutant.actions["cache_resets"].append(arrives)
        arrives += 1
    prompt = (focus.prompt + answer)[:longest]
    again = evolve(focus, prompt=prompt, max_tokens=output, arrives=arrives, aborts=None)
    mutant.requests.append(again)
