"""Small changes to a scenario, aimed at the moment in which its run was fragile.

A bug usually needs two rare things at once, such as a preemption and an abort. Drawing both by luck
takes the product of their odds. So the search keeps a scenario that has reached one of them, and
these mutations bring something else to bear on that very step. The ones here apply to any engine,
and each feature adds its own.
"""

from collections.abc import Sequence

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.features.catalogue import SUPPORT
from stepcheck.generators.outsized import within_means
from stepcheck.generators.prompts import resembling
from stepcheck.generators.requests import Author, renamed, stage_for
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in, retimed, with_actions_between, without
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Moment, Mutant, Mutation
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

_MUTATIONS_AT_ONCE = (1, 1, 2, 2, 3, 4)
_CROWD, _ODDS_OF_CROPPING = 6, 0.8
"""A scenario of more requests is slow, and is mostly cut down to those near the moment."""
_LATEST_NEWCOMER, _EARLIEST_NEWCOMER = 10, 4
"""In steps from the moment."""
_ODDS_OF_JOINING_THE_FOCUS, _ODDS_OF_RESEMBLING_IT = 0.7, 0.6
_LIMITS = (
    "num_blocks",
    "num_blocks",
    "max_batch_tokens",
    "max_batch_requests",
    "max_model_len",
    "block_size",
)
_LONGEST_RUN_ON = 64
_FIRST_EXTENSION_SERIAL = 600


def mutate(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    if len(scenario.requests) > _CROWD and choices.chance(_ODDS_OF_CROPPING):
        scenario, moment = _cropped(choices, scenario, moment)
    mutations, used = [*_GENERAL], features_in(scenario)
    for feature, support in SUPPORT.items():
        if target.has(feature) and (feature in used or not support.specialised):
            mutations += support.mutations()
    chosen = [choices.weighted(mutations) for _ in range(choices.pick(_MUTATIONS_AT_ONCE))]
    return apply(target, choices, scenario, moment, chosen)


def reshape(target: Target, choices: Choices, scenario: Scenario) -> Scenario:
    """Other lengths, times and limits, with no request or feature added."""
    moment = Moment(0, choices.pick(scenario.requests).id, 0, 0)
    count = choices.between(1, max(_MUTATIONS_AT_ONCE))
    chosen = [choices.pick(_RESHAPING) for _ in range(count)]
    return apply(target, choices, scenario, moment, chosen)


def apply(
    target: Target,
    choices: Choices,
    scenario: Scenario,
    moment: Moment,
    mutations: Sequence[Mutation],
) -> Scenario:
    """The scenario after these mutations, made into one that the engine can take."""
    mutant = Mutant(target, choices, scenario, moment)
    for mutation in mutations:
        mutation(mutant)
    mutant.requests = renamed(mutant.requests)
    mutated = mutant.scenario()
    if scenario.config.priority and not mutated.config.priority:
        mutated = without(mutated, Feature.PRIORITY)
    return target.adapt(mutated, oversize=target.has_oversize(scenario))


def _cropped(choices: Choices, scenario: Scenario, moment: Moment) -> tuple[Scenario, Moment]:
    """Keep the focus, and a few of the requests that arrived just before the moment."""
    requests = scenario.requests
    focus = next((each for each in requests if each.id == moment.request_id), requests[0])
    near = [each for each in requests if each is not focus and each.arrives <= moment.step]
    near = [each for each in near if each.rank == focus.rank] or near
    ids = {focus.id, *(each.id for each in near[-choices.between(1, _CROWD) :])}
    kept = [each for each in requests if each.id in ids]
    start = min(each.arrives for each in kept)
    scenario = with_actions_between(evolve(scenario, requests=kept), start, moment.step)
    return retimed(scenario, lambda step: step - start), moment._replace(step=moment.step - start)


def _add_a_newcomer(mutant: Mutant) -> None:
    """A request arrives at the moment, or soon after, to find what the moment left behind."""
    choices, focus = mutant.choices, mutant.requests[mutant.focus]
    longest = max(len(each.prompt) + each.max_tokens for each in mutant.requests)
    stage = within_means(
        stage_for(mutant.engine, choices, mutant.config, features_in(focus) & {Feature.MEDIA}),
        longest,
    )
    if stage.largest < 2:
        return
    later, earlier = choices.below(_LATEST_NEWCOMER), choices.below(_EARLIEST_NEWCOMER)
    arrives = max(0, mutant.about_now() + choices.pick((0, 0, later, -earlier)))
    request = Author(stage).request("", arrives, mutant.requests)
    if choices.chance(_ODDS_OF_JOINING_THE_FOCUS):
        request = evolve(request, rank=focus.rank, namespace=focus.namespace)
    if (mutant.config.prefix_cache or mutant.config.host_blocks) and choices.chance(
        _ODDS_OF_RESEMBLING_IT
    ):
        prompt = resembling(stage, focus, len(request.prompt))
        request = evolve(request, prompt=prompt, media=focus.media)
    mutant.requests.append(request)


def clear_the_stage(mutant: Mutant) -> None:
    """End all but the focus just after the moment, so that nothing overwrites what it left."""
    now, focus = mutant.moment.step, mutant.requests[mutant.focus]
    mutant.requests = [each for each in mutant.requests if each.arrives <= now or each is focus]
    mutant.focus = mutant.requests.index(focus)
    mutant.keep_actions_until(now)
    for place, request in enumerate(mutant.requests):
        if place == mutant.focus or (request.aborts is not None and request.aborts <= now):
            continue
        if mutant.engine.has(Feature.ABORT):
            mutant.edit(place, aborts=now + 1)
        else:
            mutant.edit(place, max_tokens=min(request.max_tokens, now + 1 - request.arrives))


def _drop_someone(mutant: Mutant) -> None:
    place = mutant.choices.below(len(mutant.requests))
    if place != mutant.focus:
        del mutant.requests[place]
        mutant.focus -= place < mutant.focus


def _resize_someone(mutant: Mutant) -> None:
    place = mutant.someone()
    request, change = mutant.requests[place], _nudge(mutant)
    if mutant.choices.pick((False, True)):
        mutant.edit(place, max_tokens=max(1, request.max_tokens + change))
    else:
        longer = request.prompt + private_prompt(_FIRST_EXTENSION_SERIAL + place, max(0, change))
        mutant.edit(place, prompt=longer[: max(1, len(request.prompt) + change)])


def _let_someone_run_on(mutant: Mutant) -> None:
    """To the largest size that fits, with nothing to end it sooner."""
    place = mutant.someone()
    room = mutant.engine.largest_request(mutant.config) - len(mutant.requests[place].prompt)
    mutant.edit(place, max_tokens=max(1, min(room, _LONGEST_RUN_ON)), aborts=None, stop_token=None)


def _finish_someone_about_now(mutant: Mutant) -> None:
    """Its last token is then sampled, or in flight, while the rare thing happens."""
    place = mutant.choices.below(len(mutant.requests))
    mutant.edit(place, max_tokens=max(1, mutant.about_now() - mutant.requests[place].arrives))


def _retime_someone(mutant: Mutant) -> None:
    place = mutant.choices.below(len(mutant.requests))
    request = mutant.requests[place]
    delay = max(-request.arrives, _nudge(mutant))
    mutant.requests[place] = retimed(request, lambda step: step + delay)


def _nudge_a_limit(mutant: Mutant) -> None:
    name = mutant.choices.pick(_LIMITS)
    mutant.configure(**{name: max(1, getattr(mutant.config, name) + _nudge(mutant))})


def _squeeze_the_pool(mutant: Mutant) -> None:
    """Make the pool run out at about the moment."""
    mutant.configure(num_blocks=max(1, mutant.moment.blocks + mutant.choices.between(-1, 2)))


def _squeeze_the_budget(mutant: Mutant) -> None:
    """Make the budget run out at about the moment."""
    mutant.configure(max_batch_tokens=max(1, mutant.choices.near(mutant.moment.tokens)))


def _tighten_to_the_longest(mutant: Mutant) -> None:
    """Make the longest request, or one that is just longer, the most that fits."""
    choices, config = mutant.choices, mutant.config
    longest = max(len(each.prompt) + each.max_tokens for each in mutant.requests)
    longest = max(2, choices.near(longest))
    just_enough = -(-longest // config.block_size) + choices.pick((0, 0, 1, 2))
    blocks = choices.pick((just_enough, config.num_blocks))
    mutant.configure(max_model_len=longest, num_blocks=blocks)


def _choose_an_option(mutant: Mutant) -> None:
    if options := mutant.engine.profile.options:
        name = mutant.choices.pick(list(options))
        value = mutant.choices.pick(options[name])
        mutant.configure(options={**mutant.config.options, name: value})


def _nudge(mutant: Mutant) -> int:
    """A token or two, or a whole block, in either direction."""
    return mutant.choices.pick((1, -1)) * mutant.choices.pick((1, 1, 2, mutant.config.block_size))


_GENERAL: Sequence[tuple[Mutation, int]] = (
    (_add_a_newcomer, 4 * USUAL_WEIGHT),
    (_resize_someone, 3 * USUAL_WEIGHT),
    (_nudge_a_limit, 3 * USUAL_WEIGHT),
    (_squeeze_the_pool, 3 * USUAL_WEIGHT),
    (_squeeze_the_budget, USUAL_WEIGHT),
    (clear_the_stage, USUAL_WEIGHT),
    (_drop_someone, USUAL_WEIGHT),
    (_let_someone_run_on, USUAL_WEIGHT),
    (_finish_someone_about_now, 2 * USUAL_WEIGHT),
    (_retime_someone, USUAL_WEIGHT),
    (_tighten_to_the_longest, USUAL_WEIGHT),
    (_choose_an_option, USUAL_WEIGHT),
)
_RESHAPING: Sequence[Mutation] = (
    _resize_someone,
    _resize_someone,
    _nudge_a_limit,
    _retime_someone,
    _tighten_to_the_longest,
)
