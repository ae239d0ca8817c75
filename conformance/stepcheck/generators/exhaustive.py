"""Every scenario within small bounds, so that a report can say "all of them".

A random search can only say what it tried. Within a scope of two tiny requests there are few enough
scenarios to play each one, and a good share of bugs already shows there.
"""

from collections.abc import Iterator
from itertools import product

from attrs import frozen

from stepcheck.engines.target import Target
from stepcheck.generators.requests import request_ids
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.fields import switches
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest


@frozen(kw_only=True)
class Scope:
    requests: int
    length: int
    """`max_model_len`, and the most that the budget may be."""
    block_size: int
    spare_blocks: int
    """Beyond those that one request of that length needs."""
    latest: int
    """The last step before which a request arrives or is aborted."""
    features: tuple[Feature, ...]

    def describe(self, target: Target) -> str:
        used = [feature for feature in self.features if target.has(feature)]
        spare = f"up to {self.spare_blocks}" if self.spare_blocks else "no"
        return (
            f"up to {self.requests} requests that fit, the first at step 0 and all events by step "
            f"{self.latest}; max_model_len {self.length}, budget up to {self.length}, seats up to "
            f"{self.requests}, blocks of up to {self.block_size}, {spare} spare blocks; "
            + (f"with and without {', '.join(used)}; " if used else "")
            + (
                "prompts that share all they can, or nothing; "
                if Feature.PREFIX_CACHE in used
                else ""
            )
            + "each config after fit"
        )

    def scenarios(self, target: Target) -> Iterator[Scenario]:
        aborting = Feature.ABORT in self.features and target.has(Feature.ABORT)
        for config in dict.fromkeys(map(target.fit, self._configs())):
            scripts = list(
                self._scripts(min(self.length, target.largest_request(config)), aborting)
            )
            for count in range(1, self.requests + 1):
                for chosen in product(scripts, repeat=count):
                    arrivals = [arrives for _, _, arrives, _ in chosen]
                    if arrivals[0] == 0 and arrivals == sorted(arrivals):
                        yield _scenario(config, chosen, shared=False)
                        if config.prefix_cache and count > 1:
                            yield _scenario(config, chosen, shared=True)

    def _configs(self) -> Iterator[Config]:
        """Each feature is off, or as little on as it can be."""
        offs = {name: off for name, feature, off, _ in switches(Config) if feature in self.features}
        for size, spare, budget, seats, *values in product(
            range(1, self.block_size + 1),
            range(self.spare_blocks + 1),
            range(1, self.length + 1),
            range(1, self.requests + 1),
            *[(off, type(off)(off + 1)) for off in offs.values()],
        ):
            blocks = -(-self.length // size) + spare
            chosen = dict(zip(offs, values, strict=True))
            yield Config(budget, seats, size, blocks, self.length, **chosen)

    def _scripts(self, largest: int, aborting: bool) -> Iterator["_Script"]:
        for prompt in range(1, largest):
            for max_tokens, arrives in product(
                range(1, largest - prompt + 1), range(self.latest + 1)
            ):
                for aborts in (None, *(range(arrives, self.latest + 1) if aborting else ())):
                    yield prompt, max_tokens, arrives, aborts


_Script = tuple[int, int, int, int | None]


def _scenario(config: Config, scripts: tuple[_Script, ...], shared: bool) -> Scenario:
    names = request_ids(len(scripts))
    requests = [
        ScriptedRequest(
            names[at],
            private_prompt(0 if shared else at, prompt),
            tokens,
            arrives=arrives,
            aborts=aborts,
        )
        for at, (prompt, tokens, arrives, aborts) in enumerate(scripts)
    ]
    return Scenario(config, requests)


_PLAIN = (Feature.CHUNKED_PREFILL,)
_USUAL = (*_PLAIN, Feature.ABORT, Feature.PREFIX_CACHE)
_FAST = (*_USUAL, Feature.OVERLAP, Feature.DRAFTS)

SCOPES = (
    Scope(requests=2, length=3, block_size=1, spare_blocks=0, latest=1, features=_PLAIN),
    Scope(requests=2, length=3, block_size=2, spare_blocks=0, latest=1, features=_USUAL),
    Scope(requests=2, length=4, block_size=2, spare_blocks=1, latest=1, features=_USUAL),
    Scope(requests=2, length=4, block_size=2, spare_blocks=1, latest=2, features=_FAST),
)
"""Each is several times the one before. A run reports the last that it finished."""
