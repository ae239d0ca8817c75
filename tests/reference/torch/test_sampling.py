import pytest
import torch
from attrs import evolve

from stepcheck_reference import Scheduler
from stepcheck_reference.torch import Sampling
from stepcheck_reference.torch.sampling import choose
from tests.reference.torch.support import TIGHT, Watched, serve, small_model, workload

WARM = Sampling(temperature=0.8, top_p=0.9, seed=7)
PROBABILITIES = torch.tensor([0.15, 0.5, 0.05, 0.3])


def alone(sampling):
    config = evolve(TIGHT, max_batch_tokens=48, max_batch_requests=1, prefix_cache=False)
    return serve(Scheduler(config, Watched(small_model(), config, sampling)), workload())


@pytest.mark.parametrize(("drafts", "event"), [(0, "stand-ins"), (3, "accepted drafts")])
def test_the_schedule_does_not_change_a_draw(drafts, event):
    config = evolve(TIGHT, overlap=1, draft_tokens=drafts)
    executor = Watched(small_model(), config, WARM)
    assert serve(Scheduler(config, executor), workload()[::-1]) == alone(WARM)
    assert executor.saw("preemption", "chunking", "sharing", event), executor.seen


def test_the_seed_does():
    assert alone(WARM) != alone(evolve(WARM, seed=8))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1), PROBABILITIES),
        (Sampling(0.5), PROBABILITIES**2),
        (Sampling(1, top_p=0.7), torch.tensor([0, 0.5, 0, 0.3])),
        (Sampling(1, top_p=0.85), torch.tensor([0.15, 0.5, 0, 0.3])),
        (Sampling(1, top_p=1e-9), torch.tensor([0, 1, 0, 0])),
        (Sampling(1e-37), torch.tensor([0, 1, 0, 0])),
    ],
)
@pytest.mark.parametrize("varied", ["request", "position"])
def test_the_distribution(sampling, weights, varied):
    draws = range(3000)
    places = [(str(draw), 0) if varied == "request" else ("a", draw) for draw in draws]
    logits = (PROBABILITIES.log() + 50).expand(len(draws), -1).to(small_model().device)
    shares = choose(logits.contiguous(), sampling, places).cpu().bincount(minlength=4) / len(draws)
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.035, rtol=0)
    assert not shares[weights == 0].any()


@pytest.mark.parametrize(
    "settings", [{"temperature": -1}, {"temperature": torch.nan}, {"top_p": 0}, {"top_p": 1.1}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Sampling(**settings)
