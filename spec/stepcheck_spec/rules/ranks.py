"""Rules for data-parallel ranks, which share collectives and so must move together."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import permutations
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import Entered
from stepcheck_spec.facts import CheckedBatch, CheckedStep
from stepcheck_spec.records import Agreed, Feature, Kind
from stepcheck_spec.rules.agreements import REFUTATIONS
from stepcheck_spec.rules.base import Rule


@define(eq=False)
class DpLockstep(Rule):
    """No rank waits in a collective that another will not enter."""

    id = "dp-lockstep"
    needs = Feature.DATA_PARALLEL
    clauses: ClassVar = {
        "sequence": (
            "After each step, all ranks have entered the same sequence of forward passes "
            "and named collectives."
        ),
    }
    exercised_when = "one rank had rows in a step and another had none"

    _entered: defaultdict[int, list[str | None]] = field(factory=lambda: defaultdict(list))
    """For each rank, the collectives of this step. A forward pass has no name."""

    def on_batch(self, ran: CheckedBatch) -> None:
        self._entered[ran.batch.rank].append(None)

    def on_collective(self, entered: Entered) -> None:
        self._entered[entered.rank].append(entered.name)

    def on_step(self, step: CheckedStep) -> None:
        ranks = self.run.ranks
        if len(ranks) == 1:
            self._entered.clear()
            return
        sequences = [self._entered.pop(rank.index, []) for rank in ranks]
        for rank, sequence in enumerate(sequences):
            if sequence != sequences[0]:
                self.fail(
                    "sequence",
                    f"rank 0 entered {_spell(sequences[0])}, while rank {rank} entered "
                    f"{_spell(sequence)}. Real ranks would hang here.",
                    *ranks[0].open,
                    *ranks[rank].open,
                    named=(),
                    ranks=[0, rank],
                )
        if not self.exercised:
            self.exercised = len({rank.rows > 0 for rank in ranks}) > 1


def _spell(sequence: list[str | None]) -> str:
    parts = ("a forward pass" if name is None else f"collective '{name}'" for name in sequence)
    return ", then ".join(parts) or "nothing"


@define(eq=False)
class DpStepType(Rule):
    """Ranks agree on the step type."""

    id = "dp-step-type"
    needs = Feature.DATA_PARALLEL
    clauses: ClassVar = {
        "truthful": (
            "A stated kind is `prefill`, `decode` or `mixed`. A `decode` batch has no prefill row, "
            "and a `prefill` batch no decode row."
        ),
        "agree": "Where the ranks' n-th batches state a kind, it is the same one.",
        "same-values": "Where they state `agreed` values, those are the same.",
        "true-values": "Those of them that have a standard name are true of all these batches.",
        "unstated": (
            "Where none of them states a kind or a value, no rank runs a prefill row "
            "while another runs a decode row."
        ),
    }
    exercised_when = (
        "one rank had a prompt to prefill while another was decoding, "
        "and either what they stated varied, or they stated nothing and the prefix cache was off"
    )

    _contested: bool = False
    _kinds: set[str | None] = field(factory=set)
    _agreements: set[Mapping[str, Agreed]] = field(factory=set)
    _launched: Counter[int] = field(factory=Counter)
    _rounds: defaultdict[int, list[CheckedBatch]] = field(factory=lambda: defaultdict(list))

    def on_batch(self, ran: CheckedBatch) -> None:
        self._check_kind(ran)
        if self.run.config.ranks == 1:
            return
        peers = self._join_round(ran)
        stated = [peer for peer in peers if peer.batch.kind is not None]
        if stated and stated[0].batch.kind != stated[-1].batch.kind:
            one, other = stated[0].batch, stated[-1].batch
            self.fail(
                "agree",
                f"rank {one.rank} ran a {one.kind} batch while rank {other.rank} "
                f"ran a {other.kind} batch.",
                *(row.request_id for row in one.rows + other.rows),
                named=(),
                ranks=[one.rank, other.rank],
            )
        agreeing = [peer for peer in peers if peer.batch.agreed]
        if ran.batch.agreed:
            self._check_same_values(agreeing[0], ran)
        if len(peers) == self.run.config.ranks:
            if agreeing:
                self._check_true_values(agreeing[0].batch.agreed, peers)
            elif not stated:
                self._check_rows(peers)
        if not self.exercised:
            self._kinds.add(ran.batch.kind)
            if ran.batch.agreed:
                self._agreements.add(ran.batch.agreed)
            if not self._contested and len(peers) == 1:
                self._contested = self._ranks_want_different_steps()
            self.exercised = self._contested and self._could_disagree()

    def _could_disagree(self) -> bool:
        """Ranks that call every batch `mixed` agree whatever they do."""
        if self._kinds == {None} and not self._agreements:
            return not self.run.config.prefix_cache
        return len(self._kinds - {None}) > 1 or len(self._agreements) > 1

    def _join_round(self, ran: CheckedBatch) -> list[CheckedBatch]:
        """The n-th batches launched so far, where this is its rank's n-th."""
        self._launched[ran.batch.rank] += 1
        nth = self._launched[ran.batch.rank]
        peers = self._rounds[nth]
        peers.append(ran)
        if len(peers) == self.run.config.ranks:
            del self._rounds[nth]
        return peers

    def _check_kind(self, ran: CheckedBatch) -> None:
        kind = ran.batch.kind
        if kind is None:
            return
        if not isinstance(kind, Kind):
            rank = ran.batch.rank
            message = f"a batch of rank {rank} states the kind {kind!r}, which does not exist."
            self.fail("truthful", message, ranks=[rank])
        if stray := (ran.prefill if kind == "decode" else kind == "prefill" and ran.decode):
            name = stray.tracked.id
            self.fail(
                "truthful", f"a {kind} batch has a {stray.phase} row of request {name}.", name
            )

    def _check_same_values(self, first: CheckedBatch, ran: CheckedBatch) -> None:
        one, other = first.batch, ran.batch
        for name in {**one.agreed, **other.agreed}:
            if one.agreed.get(name) != other.agreed.get(name):
                self.fail(
                    "same-values",
                    f"rank {one.rank} ran with {name} = {one.agreed.get(name)}, while rank "
                    f"{other.rank} ran with {other.agreed.get(name)}.",
                    *(row.request_id for row in one.rows + other.rows),
                    named=(),
                    ranks=[one.rank, other.rank],
                )

    def _check_true_values(self, agreed: Mapping[str, Agreed], peers: list[CheckedBatch]) -> None:
        for name, value in agreed.items():
            if name in REFUTATIONS and (fact := REFUTATIONS[name](value, peers)):
                is_about_all = not (fact.requests or fact.ranks)
                self.fail(
                    "true-values",
                    f"the ranks agreed on {name} = {value}, but {fact.text}.",
                    *(row.request_id for peer in peers for row in peer.batch.rows),
                    named=fact.requests,
                    ranks=range(len(peers)) if is_about_all else fact.ranks,
                )

    def _check_rows(self, peers: list[CheckedBatch]) -> None:
        for one, other in permutations(peers, 2):
            if one.prefill and other.decode:
                prefills, decodes = one.prefill.tracked.id, other.decode.tracked.id
                self.fail(
                    "unstated",
                    f"rank {one.batch.rank} prefilled request {prefills} while "
                    f"rank {other.batch.rank} decoded request {decodes}.",
                    prefills,
                    decodes,
                    ranks=[one.batch.rank, other.batch.rank],
                )

    def _ranks_want_different_steps(self) -> bool:
        requests = [tracked for tracked in self.run.open.values() if tracked.fits]
        decoding = {tracked.request.rank for tracked in requests if tracked.prefilled}
        prefilling = {
            tracked.request.rank
            for tracked in requests
            if len(tracked.request.prompt) - tracked.furthest > 1
        }
        return bool(decoding and prefilling) and len(decoding | prefilling) > 1
