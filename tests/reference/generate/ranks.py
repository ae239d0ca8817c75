"""What the rank processes do. Each act takes a rank's group, and returns its report."""

import os
import random
import signal
import time
from functools import partial

from stepcheck_reference import Mixed, Phased, Scheduler
from stepcheck_spec.records import Config, Request
from tests.reference.toys import Counter

POLICIES = {"mixed": Mixed, "phased": partial(Phased, all_interval=2, any_interval=5)}
STEPS = 60


def config(ranks):
    return Config(8, 3, 2, num_blocks=14, max_model_len=28, chunked_prefill=True, ranks=ranks)


def arrivals(step, ranks):
    """The last rank never gets a request."""
    choices = random.Random(step)
    return [
        Request(
            f"{step}-{rank}", range(2, choices.randint(3, 14)), choices.randint(1, 8), rank=rank
        )
        for rank in range(ranks - 1)
        if step < 30 and choices.random() < 0.3
    ]


def schedule(group):
    kinds = {}
    for name, policy in POLICIES.items():
        model = Counter()
        scheduler = Scheduler(
            config(group.size), model, policy=policy(), rank=group.rank, group=group
        )
        for step in range(STEPS):
            for request in arrivals(step, group.size):
                if request.rank == group.rank:
                    scheduler.submit(request)
            scheduler.step()
        kinds[name] = model.kinds(group.rank)
    return kinds


def generate(group, checkpoint, calls):
    from stepcheck_reference.torch import Sampling
    from stepcheck_reference.torch.llm import LLM, Limits

    limits = Limits(max_batch_tokens=16, max_batch_requests=2, overlap=1)
    completions = []
    for policy, sampling in zip(POLICIES.values(), [Sampling(), Sampling(1.0)], strict=True):
        llm = LLM(checkpoint, device="cpu", limits=limits, policy=policy, group=group)
        completions += [llm.generate(prompts, 12, sampling=sampling) for prompts in calls]
    return completions


def generate_from_different_prompts(group, checkpoint):
    return generate(group, checkpoint, [[f"rank {group.rank}"]])


def values_of_many_sizes(group):
    return [group.all_gather("text", "é" * size * group.rank) for size in range(40)]


def slow(group, seconds):
    if group.rank == 1:
        time.sleep(seconds)
    return group.all_gather("kind", group.rank)


def different_names(group):
    return group.all_gather(["kind", "has-prefill"][group.rank], 0)


def leave_early(group):
    return group.rank == 1 or group.all_gather("kind", 0)


def signalled(group, number):
    for step in range(10):
        if step == 5 and group.rank == 1:
            os.kill(os.getpid(), signal.Signals(number))
        group.all_gather("kind", 0)


def main(act, rank, size, store, reports, limits):
    from stepcheck_reference.torch.distributed import RankError, join

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    try:
        with join("cpu", init_method=store.as_uri(), **limits) as group:
            report = act(group)
    except RankError as error:
        report = error
    reports.put((rank, report))
