"""Keeps ids unique for the checker, while the engine is given one again.

The rules, the stories and the timeline all know a request by its id. So a retry has a name of its
own on this side, and the id of its predecessor on the engine's, and what the engine says is
translated on its way in.
"""

from collections.abc import Mapping

from attrs import evolve

from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.records import Batch, Finish, Output, Step


class Aliases:
    def __init__(self) -> None:
        self._bearers: dict[str, list[str]] = {}
        """For each id that has been used again, the requests that have had it, in order."""
        self._ids: dict[str, str] = {}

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
                told = {each.request_id for each in outputs if each.finish}
                bearers = map(requests.get, self._bearers.get(output.request_id, ()))
                aborted = [each for each in bearers if each and each.aborted_at is not None]
                untold = [each.id for each in aborted if each.finished_at is None]
                name = next((each for each in reversed(untold) if each not in told), name)
            outputs.append(evolve(output, request_id=name))
        excluded = {self._name_of(id): why for id, why in step.excluded.items()}
        return evolve(step, outputs=outputs, excluded=excluded)

    def _name_of(self, id: str) -> str:
        return self._bearers[id][-1] if id in self._bearers else id
