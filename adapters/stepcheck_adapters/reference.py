"""The reference scheduler under each of its policies. Nothing is replaced but the network."""

from collections.abc import Sequence

from attrs import define, evolve, field

from stepcheck_adapters.lockstep import Lockstep
from stepcheck_reference import Collective, Mixed, Phased, Policy, Scheduler, Static
from stepcheck_reference.pause import Pause
from stepcheck_reference.router import Router
from stepcheck_reference.votes import Quorum
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature, PauseMode, Request, Step, Vote

_UNDER_EVERY_POLICY = frozenset(
    {
        *("fcfs", "priority-order", "prefix-reuse", "no-lost-hit", "no-needless-row"),
        *("no-skipped-request", "no-stale-drafts", "table-width", "no-token-after-abort"),
        *("no-growth", "draft-kv", "window-release", "encode-once"),
    }
)


class Reference(Engine):
    """Mixed batches, decodes first."""

    profile = Profile(
        tried_on={"stepcheck_reference": ()},
        features={
            Feature.ABORT,
            Feature.NAMESPACE,
            Feature.STOP_TOKEN,
            Feature.SEVERAL_STOP_TOKENS,
            Feature.CHUNKED_PREFILL,
            Feature.PREFIX_CACHE,
            Feature.CACHE_RESET,
            Feature.PRIORITY,
            Feature.OVERLAP,
            Feature.DRAFTS,
            Feature.DATA_PARALLEL,
            Feature.OVERSIZE,
            Feature.PAUSE,
            Feature.ID_REUSE,
            Feature.SOAK,
            Feature.SLIDING_WINDOW,
            Feature.LOCAL_ATTENTION,
            Feature.RECURRENT_STATE,
            Feature.DRAFTER_CACHE,
            Feature.MEDIA,
            Feature.OFFLOAD,
            Feature.DISAGGREGATION,
        },
        promises=_UNDER_EVERY_POLICY | {"decode-first", "work-conserving", "bounded-wait"},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        """KV moves into the prefix cache."""
        return evolve(config, prefix_cache=True) if config.moves_kv else config

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self.lockstep = Lockstep(config.ranks, executor)
        self.schedulers: list[Scheduler] = []
        for rank in range(config.ranks):
            group = None if config.prefill_ranks else self.lockstep.group(rank)
            self.schedulers.append(
                Scheduler(
                    config,
                    executor,
                    policy=self.policy(),
                    rank=rank,
                    group=group,
                    peers=self.schedulers,
                )
            )
        self._pauses: list[Pause] = []
        self._router = Router(self.schedulers, executor) if config.prefill_ranks else None

    def policy(self) -> Policy:
        """A new policy, for one rank. Override it to put your own under the suite."""
        return Mixed()

    @property
    def _ranks(self) -> Sequence[Scheduler | Pause]:
        """What takes each rank's calls now."""
        return self._pauses or self.schedulers

    def submit(self, request: Request) -> None:
        (self._router or self._ranks[request.rank]).submit(request)

    def abort(self, request_id: str) -> None:
        for rank in [self._router] if self._router else self._ranks:
            rank.abort(request_id)

    def reset_cache(self) -> bool:
        if any(scheduler.is_copying for scheduler in self.schedulers):
            return False
        if not all(scheduler.idle for scheduler in self.schedulers):
            return False
        return all(scheduler.reset_cache() for scheduler in self.schedulers)

    def pause(self, mode: str) -> bool:
        if self.config.moves_kv:
            return False
        self._pauses = [Pause(scheduler, PauseMode(mode)) for scheduler in self.schedulers]
        return True

    def resume(self) -> None:
        for pause in self._pauses:
            pause.resume()
        self._pauses = []

    def step(self) -> Step:
        if self._router:
            return _merge(self._router.step())
        results = self.lockstep.run([rank.step for rank in self._ranks])
        steps = [step for step in results if step is not None]
        if len(steps) < len(results):  # The ranks fell out of lockstep, as the executor has seen.
            return Step()
        return steps[0] if len(steps) == 1 else _merge(steps)


_WITHOUT_TRANSFERS = Reference.profile.features - {Feature.OFFLOAD, Feature.DISAGGREGATION}


class PhasedReference(Reference):
    """Prefill steps and decode steps, chosen by vote."""

    profile = evolve(
        Reference.profile,
        features=_WITHOUT_TRANSFERS,
        promises=_UNDER_EVERY_POLICY | {"single-phase"},
        options={
            "all_interval": (1, 2, 3, 5),
            "any_interval": (1, 2, 4, 7),
            "watermark": (1.0, 0.9, 0.5),
        },
        # With the options left out, a request may wait a whole default interval to be voted on.
        patience=Phased().any_interval + 8,
    )

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._clerk = self.schedulers[0].group = _Clerk(self.schedulers[0].group)

    def policy(self) -> Policy:
        return Phased(**self.config.options)

    def step(self) -> Step:
        policy = self.schedulers[0].policy
        point = policy.attempt_point(policy.decode_steps) if isinstance(policy, Phased) else None
        step = super().step()
        votes = self._clerk.minutes({"wants-prefill": point, "has-prefill": Quorum.ANY})
        return evolve(step, votes=votes) if votes else step


class StaticReference(Reference):
    """Static batching, for comparisons."""

    profile = evolve(
        Reference.profile,
        features=_WITHOUT_TRANSFERS,
        promises=_UNDER_EVERY_POLICY | {"decode-first"},
        waivers={"continuous-admission": "nobody joins a static batch until all of it has ended"},
    )

    def policy(self) -> Policy:
        return Static()


@define
class _Clerk:
    """One rank's link to its group, which notes the ballots that pass through it."""

    group: Collective
    _heard: list[tuple[str, Sequence[int]]] = field(factory=list)

    def all_gather(self, name: str, value: int) -> Sequence[int]:
        ballots = self.group.all_gather(name, value)
        self._heard.append((name, ballots))
        return ballots

    def minutes(self, quorums: dict[str, Quorum | None]) -> list[Vote]:
        """The votes since the last call, among those whose quorum is known."""
        heard, self._heard = self._heard, []
        return [
            Vote(name, quorum.value, ballots)
            for name, ballots in heard
            if (quorum := quorums.get(name))
        ]


def _merge(steps: list[Step]) -> Step:
    return Step(
        [output for step in steps for output in step.outputs],
        [free for step in steps for free in step.free_blocks or ()],
        {id: why for step in steps for id, why in step.excluded.items()},
        own_free_blocks=[
            [free for counts in pool for free in counts]
            for pool in zip(*(step.own_free_blocks for step in steps), strict=True)
        ],
        paused_ranks=[rank for step in steps for rank in step.paused_ranks],
    )
