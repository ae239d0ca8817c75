import multiprocessing
import signal
from functools import partial

import pytest

pytest.importorskip("torch")

from stepcheck_adapters.reference import Reference
from stepcheck_reference.torch.distributed import RankError, join
from tests.reference.toys import Counter

from . import ranks

HUNG = 60


@pytest.fixture
def launch(tmp_path):
    """Run an act in real processes, and return the reports of those that are meant to survive."""
    context = multiprocessing.get_context("forkserver")  # It imports torch once for all ranks.
    context.set_forkserver_preload(["stepcheck_reference.torch.llm"])
    processes = []

    def launch(act, size, victims=0, **limits):
        queue = context.Queue()
        for rank in range(size):
            arguments = act, rank, size, tmp_path / "store", queue, limits
            processes.append(context.Process(target=ranks.main, args=arguments))
            processes[-1].start()
        reports = dict(queue.get(timeout=HUNG) for _ in range(size - victims))
        for rank in reports:
            processes[rank].join(HUNG)
            assert processes[rank].exitcode == 0
        return [reports[rank] for rank in sorted(reports)]

    yield launch
    for process in processes:
        process.kill()
        process.join()


def kinds_in_one_process(policy, size):
    class Engine(Reference):
        def policy(self):
            return policy()

    model = Counter()
    engine = Engine(ranks.config(size), model)
    for step in range(ranks.STEPS):
        for request in ranks.arrivals(step, size):
            engine.submit(request)
        engine.step()
    assert not any(batch.rows for batch in model.batches if batch.rank == size - 1)
    return [model.kinds(rank) for rank in range(size)]


@pytest.mark.parametrize("size", [2, 4])
def test_processes_take_the_step_types_of_lockstep_and_an_idle_rank_keeps_up(launch, size):
    reports = launch(ranks.schedule, size)
    for name, policy in ranks.POLICIES.items():
        kinds = [report[name] for report in reports]
        assert kinds == kinds_in_one_process(policy, size)
        assert len(kinds[-1]) == ranks.STEPS
        assert set(kinds[-1]) == set("pdm" if name == "mixed" else "pd")


@pytest.mark.parametrize("size", [2, 4])
def test_every_rank_returns_what_one_process_would(launch, checkpoint, prompts, size):
    calls = [prompts, prompts[:1]]  # In the second, all ranks but one are idle.
    act = partial(ranks.generate, checkpoint=checkpoint, calls=calls)
    assert launch(act, size) == [act(None)] * size


def test_ranks_with_different_prompts_do_not_start(launch, checkpoint):
    for error in launch(partial(ranks.generate_from_different_prompts, checkpoint=checkpoint), 2):
        assert "the ranks were given different prompts" in str(error)


def test_values_may_differ_in_size(launch):
    assert launch(ranks.values_of_many_sizes, 2) == [[["", "é" * size] for size in range(40)]] * 2


def test_a_rank_that_is_slower_than_the_timeout_is_not_dead(launch):
    assert launch(partial(ranks.slow, seconds=5), 2, timeout=3) == [[0, 1]] * 2


def test_a_stuck_rank_is_named(launch):
    waiting, stuck = launch(partial(ranks.slow, seconds=3), 2, patience=0.5)
    assert str(waiting) == "rank 1 is alive but stuck: rank 0 has waited 0.5 s for it in 'kind'"
    assert str(stuck) == "rank 0 left before rank 1 was done"


def test_different_collectives_are_an_error_on_every_rank(launch):
    message = (
        "the ranks entered different collectives: rank 0 is in 'kind', rank 1 is in 'has-prefill'"
    )
    assert list(map(str, launch(ranks.different_names, 2))) == [message] * 2


def test_a_rank_that_leaves_early_is_named(launch):
    assert str(launch(ranks.leave_early, 2)[0]) == "rank 1 left before rank 0 was done"


@pytest.mark.parametrize(
    ("size", "number"), [(2, signal.SIGKILL), (4, signal.SIGKILL), (4, signal.SIGSTOP)]
)
def test_a_killed_or_frozen_rank_ends_the_others(launch, size, number):
    for error in launch(partial(ranks.signalled, number=number), size, victims=1, timeout=3):
        assert isinstance(error, RankError)
        assert "lost contact with another rank, which has died or was silent for 3 s" in str(error)


def test_joining_without_a_launcher_says_what_to_do(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RankError, match="start the ranks with torchrun"), join("cpu"):
        pass
