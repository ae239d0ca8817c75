"""Engines that order, launch and report their work in unusual ways."""

from collections import Counter, defaultdict
from threading import Lock, Thread

from attrs import evolve

from stepcheck import Batch, Output
from tests.unusual.base import Paged, features_but


class Lifo(Paged):
    """Serves the newest request first, and preempts the oldest."""

    def order(self, jobs):
        return jobs[::-1]


class ReversedRows(Paged):
    """Lists the reader of a shared block before the row that fills it."""

    def plan(self, rank):
        batch = super().plan(rank)
        return evolve(batch, rows=batch.rows[::-1])


class Bursts(Paged):
    """Runs three batches in some steps, and none in most."""

    def turn(self):
        for _ in range((0, 3, 0, 0, 1)[self.now % 5]):
            self.excluded = {}
            super().turn()
        ran = {row.request_id for batch in self.batches for row in batch.rows}
        self.excluded = {
            id: reason
            for id, reason in self.excluded.items()
            if id not in ran and reason != "queued"
        }


class BatchPerRow(Paged):
    """Gives every row a forward pass of its own, with placeholders on the other ranks."""

    def launch(self, batches):
        results = [[] for _ in batches]
        for index in range(max(len(batch.rows) for batch in batches)):
            for batch in batches:
                single = evolve(batch, rows=batch.rows[index : index + 1])
                results[batch.rank] += self.executor.run(single)
        self.excluded = {}
        return results


class Sleepy(Paged):
    """Works as seldom as its patience allows."""

    profile = features_but(patience=4)

    def turn(self):
        if self.now % self.profile.patience == 0:
            super().turn()


class Retries(Paged):
    """Runs each batch twice, and believes the second answer."""

    def launch(self, batches):
        super().launch(batches)
        return super().launch(batches)


class IdlePlaceholders(Paged):
    """Runs a forward pass in every step, with or without work."""

    def turn(self):
        super().turn()
        if not self.batches:
            self.launch([Batch([], rank) for rank in range(self.config.ranks)])


class Phased(Paged):
    """Takes turns at prefill steps and decode steps, on all ranks alike."""

    def phase(self):
        return "decode" if self.now % 2 else "prefill"

    def kind(self):
        return self.phase()

    def hold_back(self, job):
        return None if job.decoding == (self.phase() == "decode") else "phase"

    def plan(self, rank):
        batch = super().plan(rank)
        for id, reason in self.excluded.items():
            if batch.rows and reason == "phase" and self.jobs[id].request.rank == rank:
                self.excluded[id] = "step-type"
        return batch


class UnstatedKinds(Phased):
    """Keeps its ranks in one phase without saying which."""

    def kind(self):
        return None


class Threads(Paged):
    """Calls the executor from one thread per rank, last rank first, between collectives."""

    def launch(self, batches):
        results, lock = {}, Lock()

        def work(batch):
            with lock:
                self.executor.collective(batch.rank, "vote")
                results[batch.rank] = self.executor.run(batch)
                self.executor.collective(batch.rank, "gather")

        threads = [Thread(target=work, args=[batch]) for batch in reversed(batches)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [results[batch.rank] for batch in batches]


class LateOutputs(Paged):
    """Reports a step's outputs three steps later, a token at a time, and the finish apart."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.due = defaultdict(list)

    def report(self):
        later = self.due[self.now + 3]
        for output in super().report():
            later += [Output(output.request_id, [token]) for token in output.tokens]
            later.append(Output(output.request_id, finish=output.finish))
        return self.due.pop(self.now, [])


class NoStreaming(Paged):
    """Reports nothing of a request until it has finished."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.answers = defaultdict(list)

    def report(self):
        outputs = super().report()
        for output in outputs:
            self.answers[output.request_id] += output.tokens
        return [evolve(out, tokens=self.answers[out.request_id]) for out in outputs if out.finish]


class RunsAhead(Paged):
    """Gives a request `overlap` more rows after it has reported the finish."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.rows_ahead = Counter()

    def finished(self, job):
        self.rows_ahead[job] += 1
        if self.rows_ahead[job] > self.config.overlap or len(job.tokens) > self.longest():
            self.retire(job)

    def hold_back(self, job):
        return "finished" if job.finish and not job.pages else None

    def turn(self):
        super().turn()
        ran = {row.request_id for batch in self.batches for row in batch.rows}
        for job in [job for job in self.jobs.values() if job.finish and job.id not in ran]:
            self.retire(job)


class RunsAheadOfLateOutputs(RunsAhead, LateOutputs):
    """Runs past a finish that it has not reported yet."""


class Pipelined(Paged):
    """Leaves a request out for `overlap` steps after each of its rows."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.ready_at = Counter()

    def apply(self, job, row, sampled):
        self.ready_at[job] = self.now + self.config.overlap + 1
        super().apply(job, row, sampled)

    def hold_back(self, job):
        return "in-flight" if self.now < self.ready_at[job] else None


class SlowAborts(Paged):
    """Serves an aborted request for three more steps, and then reports `aborted`."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.aborts = defaultdict(list)

    def abort(self, request_id):
        self.aborts[self.now + 3].append(request_id)

    def turn(self):
        for request_id in filter(self.jobs.__contains__, self.aborts.pop(self.now, [])):
            super().abort(request_id)
            self.outputs.append(Output(request_id, finish="aborted"))
        super().turn()


class TruncatesOversize(Paged):
    """Serves a request that does not fit for as long as it can. Prefers `length` to `stop`."""

    def accepts(self, request):
        return len(request.prompt) < self.largest_request(self.config)

    def finish_of(self, job):
        wanted = len(job.request.prompt) + job.request.max_tokens
        if len(job.tokens) == min(wanted, self.largest_request(self.config)):
            return "length"
        return super().finish_of(job)


class WildDrafts(Paged):
    """Ends its drafts with one that is no token at all, and drafts on its prefills too."""

    def propose(self, job):
        return (*job.drafts[:-1], (-1, 0, 2**40)[self.now % 3])[: self.config.draft_tokens]


class TokenByToken(Paged):
    """Prefills one token at a time, so that its prefills look like decodes."""

    def next_tokens(self, job, budget):
        if self.config.chunked_prefill and not job.decoding:
            budget = min(budget, 1)
        return super().next_tokens(job, budget)
