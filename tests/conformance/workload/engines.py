"""Engines that go wrong only well into a workload."""

import os

from attrs import evolve

from stepcheck_adapters.reference import Reference


class Dies(Reference):
    def submit(self, request):
        if len(request.prompt) == 777:
            os._exit(3)
        super().submit(request)


class Eager(Reference):
    """Out of the box it overlaps and caches. It inherited defaults for what it lacks."""

    profile = evolve(
        Reference.profile,
        features=Reference.profile.features - {"drafts"},
        options={"kept": (1,)},
        defaults={
            "overlap": 1,
            "prefix_cache": True,
            "draft_tokens": 3,
            "options.kept": 70,
            "options.dropped": 1,
        },
    )


class Misspelt(Reference):
    profile = evolve(Reference.profile, defaults={"overlaps": 1})


class Changeable(Reference):
    """It keeps every rule with any number of seats."""

    profile = evolve(
        Reference.profile,
        features=["chunked_prefill"],
        promises=(),
        waivers={"exclusion-reason": "it has fewer seats", "continuous-admission": "so has it"},
    )
    seats = 256

    def __init__(self, config, executor):
        super().__init__(evolve(config, max_batch_requests=self.seats), executor)
