"""Keeps ids unique for the checker, while the engine is given one again.

The rules, the stories and the timeline all know a request by its id. So a retry has a name of its
own on this side, and the id of its predecessor on the engine's, and what the engine says is
translated on its way in.
"""

from collections.abc import Mapping, Sequence

from attrs import evolve

from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.records import Batch, Finish, Output, Step


class Aliases:
    def __init__(self) -> None:
        self._bearers: dict[str, list[str]] = {}
        """For each id that has been used again, the requests that have had it, in order."""
        self._ids: dict[str, str] = {}
        self._in_doubt: set[str] = set()
        """Those that were given a finish `aborted` which may have been an earlier bearer's."""

    def reuse(self, predecessor: str, name: str) -> str:
        """Give a new request the id of one that has ended, and return that id."""
        id = self._ids[name] = self.id_of(predecessor)
        self._bearers.setdefault(id, [id]).append(name)
        return id

    def id_of(self, name: str) -> str:
        return self._ids.get(name, name)

    def batch(self, batch: Batch) -> Batch:
        if not self._bearers:
            return batch
        rows = [evolve(row, request_id=self._name_of(row.request_id)) for row in batch.rows]
        return evolve(batch, rows=rows)

    def step(self, step: Step, requests: Mapping[str, TrackedRequest]) -> Step:
        if not self._bearers:
            return step
        outputs: list[Output] = []
        for output in step.outputs:
            name = self._name_of(output.request_id)
            if output.finish == Finish.ABORTED:
                untold = self._aborted_and_untold(output.request_id, outputs, requests)
                self._in_doubt.discard(name)
                name = untold[-1] if untold else name
                if len(untold) > 1:
                    self._in_doubt.add(name)
            elif name in self._in_doubt:
                # So it was, and this is the request's own end. The ledger has ended it already.
                if output.finish:
                    self._in_doubt.remove(name)
                continue
            outputs.append(evolve(output, request_id=name))
        excluded = {self._name_of(id): why for id, why in step.excluded.items()}
        return evolve(step, outputs=outputs, excluded=excluded)

    def _aborted_and_untold(
        self, id: str, earlier: Sequence[Output], requests: Mapping[str, TrackedRequest]
    ) -> list[str]:
        """The bearers of an id that may yet report `aborted`, after these outputs of the step."""
        told = {each.request_id for each in earlier if each.finish}
        bearers = filter(None, map(requests.get, self._bearers.get(id, ())))
        aborted = [each for each in bearers if each.aborted_at is not None]
        return [each.id for each in aborted if each.finished_at is None and each.id not in told]

    def _name_of(self, id: str) -> str:
        return self._bearers[id][-1] if id in self._bearers else id
