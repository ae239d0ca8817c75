"""The two sides of a run: the engine under test, and the model that the suite plays."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from stepcheck_spec.census import census
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.pools import Pools
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Batch, Config, Request, Sampled, Step, Transfer


class Executor:
    """Stands where the engine would call its GPU. Call it from any thread, one call at a time."""

    def run(self, batch: Batch) -> Sequence[Sampled]:
        """Launch one forward pass, with one result per row. Reading a result waits for it."""
        raise NotImplementedError

    def collective(self, rank: int, name: str) -> None:
        """Note a collective that a rank entered. It never waits for another rank."""

    def transfer(self, transfer: Transfer) -> int:
        """Start a copy or a message, and return its number. They count from 0."""
        raise NotImplementedError

    def poll(self, number: int, *, wait: bool = False) -> bool | None:
        """Whether a transfer has succeeded, or None while it is in flight."""
        raise NotImplementedError

    def synced(self, rank: int, running: int = 0) -> None:
        """Note that the host has waited for all of a rank's batches but the last `running`."""

    def newest_token(self, results: Sequence[Sampled], row: int) -> int:
        """The token to put in a later row, for the last one that `results[row]` holds.

        An executor on a device may return a stand-in that only it understands, so that the later
        row is launched without waiting for `results`.
        """
        return results[row].tokens[-1]


class Engine:
    """An adapter. One instance serves one scenario, on all ranks."""

    profile: ClassVar[Profile] = Profile()

    @classmethod
    def fit(cls, config: Config) -> Config:
        """The nearest config that the engine accepts. It must be idempotent."""
        return config

    @classmethod
    def largest_request(cls, config: Config) -> int:
        """The most that `len(prompt) + max_tokens` may be. Lower it if you keep a reserve."""
        room = Pools(config).longest() if config.caches else config.num_blocks * config.block_size
        largest = min(config.max_model_len, room)
        return largest if config.chunked_prefill else min(largest, config.max_batch_tokens)

    def __init__(self, config: Config, executor: Executor) -> None:
        self.config = config
        self.executor = executor

    def submit(self, request: Request) -> None:
        """Take a request. Refuse it by reporting `rejected` from a step, not by raising."""
        raise AdapterError(f"{type(self).__name__} does not define submit()")

    def abort(self, request_id: str) -> None:
        """Drop a request that has not ended. Needed for the feature `abort`."""
        raise AdapterError(f"{type(self).__name__} declares 'abort' but does not define abort()")

    def reset_cache(self) -> bool:
        """Return True if all KV on all ranks is now void. Needed for the feature `cache_reset`."""
        raise AdapterError(
            f"{type(self).__name__} declares 'cache_reset' but does not define reset_cache()"
        )

    def pause(self, mode: str) -> bool:
        """Begin to pause, or return False if you lack this `PauseMode`. For the feature `pause`.

        Do not wait for it to complete. Steps go on, and say so in `paused_ranks`.
        """
        raise AdapterError(f"{type(self).__name__} declares 'pause' but does not define pause()")

    def resume(self) -> None:
        """Go on after a pause that has completed. Needed for the feature `pause`."""
        raise AdapterError(f"{type(self).__name__} declares 'pause' but does not define resume()")

    def weigh(self) -> Mapping[str, int]:
        """How many things the idle engine holds, by where it keeps them. For the feature `soak`.

        By default these are the Python objects that the adapter can reach.
        """
        return census(self, apart_from=Executor)

    def step(self) -> Step:
        """Make one turn of the engine's loop, on every rank. It is also called when idle."""
        raise AdapterError(f"{type(self).__name__} does not define step()")

    def close(self) -> None:
        """Release what the instance holds."""
