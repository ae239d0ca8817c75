"""The drafter's index gives what a search of the whole context would."""

import pytest
from attrs import evolve

from stepcheck_reference import Scheduler
from stepcheck_reference.torch import TorchExecutor
from stepcheck_spec.records import Batch, Row
from tests.reference.torch.support import TIGHT, Watched, serve, small_model, workload


def search(context, count):
    """What last followed the longest match of the last 1 to 3 tokens, repeated if need be."""
    for length in 3, 2, 1:
        for end in range(len(context) - 1, length - 1, -1):
            if context[end - length : end] == context[-length:]:
                return (context[end:] * count)[:count]
    return context[-1:] * count


@pytest.mark.parametrize(
    ("context", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),
        ([2, 3, 3, 3, 2, 4, 5, 6, 2], [4, 5, 6]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([5], [5, 5, 5]),
    ],
    ids=["longest", "latest", "cycle", "no match"],
)
def test_the_search(context, drafts):
    assert search(context, 3) == drafts


@pytest.mark.parametrize("overlap", [0, 2])
def test_every_proposal_is_that_of_the_search(overlap):
    config, requests, proposals = evolve(TIGHT, draft_tokens=3, overlap=overlap), workload(12), []

    class Listening(Scheduler):
        def _report(self, state, output):
            if not output.finish:
                proposals.append((list(state.drafts), [*state.request.prompt, *state.output]))
            super()._report(state, output)

    executor = Watched(small_model(), config)
    serve(Listening(config, executor), requests)
    assert executor.saw("preemption", "chunking", "sharing", "accepted drafts")
    assert len(proposals) > 50
    for drafts, context in proposals:
        assert drafts == search(context, 3)


def test_drafts_come_from_a_prefix_that_the_request_never_ran():
    executor = TorchExecutor(small_model(), evolve(TIGHT, draft_tokens=2))
    executor.run(Batch([Row("a", 0, range(12), blocks=[0, 1, 2])]))
    copies = [(0, 5), (1, 6), (2, 7)]
    results = executor.run(Batch([Row("b", 12, [0], blocks=[5, 6, 7, 8])], copies=copies))
    executor.run(Batch([Row("c", 0, [0] * 12, blocks=[5, 6, 7])]))
    (token,), drafts = results[0].tokens, results[0].drafts
    assert token > 0
    assert drafts == ((token + 1) % 12, (token + 2) % 12)
