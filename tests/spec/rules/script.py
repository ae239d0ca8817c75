"""An engine that replays given steps, and the words in which to write them."""

from contextlib import suppress
from math import ceil
from typing import NamedTuple

from attrs import evolve

from stepcheck import AdapterError, Batch, Config, Engine, Output, Profile, Row, Scenario, Step
from stepcheck.run.runner import Observer, outcome_of, play
from stepcheck.scenarios.model import continuation
from stepcheck_spec.events import Entered
from stepcheck_spec.features.transfers.notices import Synced
from stepcheck_spec.records import Transfer
from stepcheck_spec.scenario import ScriptedRequest

CONFIG = Config(
    max_batch_tokens=32, max_batch_requests=4, block_size=4, num_blocks=32, max_model_len=64
)
PATIENCE = 4


def ask(name, length=3, max_tokens=9, **fields):
    """A request whose prompt is its own."""
    first = 100 * ord(name)
    return ScriptedRequest(name, range(first, first + length), max_tokens, **fields)


A, B, C = ask("a"), ask("b"), ask("c")


def answer(request):
    """What the model would say to a request, if nothing stopped it."""
    return continuation(request.namespace, request.prompt, 32, request.media)


def row(request, start, end, drafts=(), **fields):
    """A right row, in blocks that are the request's own, except for the given fields."""
    tokens = (request.prompt + answer(request))[start:end] + tuple(drafts)
    first = 100 * ord(request.id)
    blocks = range(first, first + ceil((start + len(tokens)) / CONFIG.block_size))
    return evolve(Row(request.id, start, tokens, blocks, num_drafts=len(drafts)), **fields)


def prefill(request, **fields):
    return row(request, 0, len(request.prompt), **fields)


def decode(request, nth=0, **fields):
    start = len(request.prompt) + nth
    return row(request, start, start + 1, **fields)


def decodes(request, count):
    """Steps that each decode one token."""
    return [[decode(request, nth)] for nth in range(count)]


def idle(count):
    return [[]] * count


def say(request, start, end, finish=None):
    return Output(request.id, answer(request)[start:end], finish)


def free(*counts):
    return Step(free_blocks=counts)


def paused(*ranks):
    return Step(paused_ranks=ranks or [0])


def exclude(**reasons):
    return Step(excluded=reasons)


class Poll(NamedTuple):
    number: int
    wait: bool = False


def replay(
    requests,
    *steps,
    resets=(),
    pauses=(),
    delays=(),
    failures=(),
    voids=True,
    promises=(),
    waivers=(),
    **config,
):
    """The outcome of the given steps, whether or not they serve the requests to the end.

    A step is a list. Its batches, collectives, transfers and polls run in order, and then its bare
    rows as one batch. It reports its outputs, along with its `free` or `exclude`.
    """
    script = iter(steps)

    class Scripted(Engine):
        profile = Profile(
            promises=promises, waivers=dict.fromkeys(waivers, "on purpose"), patience=PATIENCE
        )

        def submit(self, request):
            pass

        def abort(self, request_id):
            pass

        def reset_cache(self):
            return voids

        def pause(self, mode):
            return True

        def resume(self):
            pass

        def step(self):
            items = next(script, None)
            if items is None:
                raise _ScriptOver
            return _perform(items, self.executor)

    watcher = _Watcher()
    scenario = Scenario(evolve(CONFIG, **config), requests, resets, pauses=pauses)
    with suppress(_ScriptOver):
        play(
            Scripted, evolve(scenario, transfer_delays=delays, transfer_failures=failures), watcher
        )
    outcome = outcome_of(watcher.checker)
    assert watcher.checker.over or next(script, None) is None, "the run ended before the script"
    return outcome


def _perform(items, executor):
    step, rows, outputs = Step(), [], []
    for item in items:
        match item:
            case Row():
                rows.append(item)
            case Output():
                outputs.append(item)
            case Step():
                step = item
            case Batch():
                executor.run(item)
            case Entered(rank, name):
                executor.collective(rank, name)
            case Transfer():
                executor.transfer(item)
            case Poll(number, wait):
                executor.poll(number, wait=wait)
            case Synced(rank, running):
                executor.synced(rank, running)
            case _:
                raise item
    if rows:
        executor.run(Batch(rows))
    return evolve(step, outputs=outputs)


class _ScriptOver(AdapterError):
    """Ends the run without a verdict on the steps that were never written."""


class _Watcher(Observer):
    def saw(self, event, checker):
        self.checker = checker
