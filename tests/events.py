"""What a run did, for tests that check that a feature really happens."""

from stepcheck.run.runner import Observer
from stepcheck_spec.events import Ran, Stepped


class Events(Observer):
    def __init__(self):
        self.seen = []

    def saw(self, event, checker):
        self.seen.append(event)

    def of(self, kind):
        return [event for event in self.seen if isinstance(event, kind)]

    @property
    def batches(self):
        return [ran.batch for ran in self.of(Ran)]

    @property
    def steps(self):
        return [stepped.step for stepped in self.of(Stepped)]

    def rows(self, request_id):
        return [row for batch in self.batches for row in batch.rows if row.request_id == request_id]

    def outputs(self, request_id):
        return [out for step in self.steps for out in step.outputs if out.request_id == request_id]
