"""A correct engine with many features, cut into small methods for others to override.

It shares no code with the reference scheduler or with the checker.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from attrs import evolve

from stepcheck import Batch, Engine, Output, Profile, Request, Row, Step

FEATURES = {
    *("abort", "namespace", "stop_token", "chunked_prefill", "prefix_cache", "cache_reset"),
    *("priority", "overlap", "drafts", "data_parallel", "oversize"),
}


def features_but(*missing, **profile):
    return Profile(features=FEATURES - set(missing), **profile)


@dataclass(eq=False)
class Job:
    request: Request
    tokens: list
    computed: int = 0
    pages: list = field(default_factory=list)
    drafts: tuple = ()
    finish: str | None = None

    @property
    def id(self):
        return self.request.id

    @property
    def decoding(self):
        return len(self.request.prompt) <= self.computed == len(self.tokens) - 1

    def prefix(self, length):
        return self.request.namespace, tuple(self.tokens[:length])


class Pool:
    """Pages with reference counts. A free page stays in the prefix cache until it is taken."""

    def __init__(self, pages):
        self.free = list(pages)
        self.references = Counter()
        self.cached = {}

    def take(self):
        page = self.free[0]
        self.cached = {prefix: kept for prefix, kept in self.cached.items() if kept != page}
        return self.share(page)

    def share(self, page):
        if not self.references[page]:
            self.free.remove(page)
        self.references[page] += 1
        return page

    def drop(self, pages):
        for page in reversed(pages):
            self.references[page] -= 1
            if not self.references[page]:
                self.free.append(page)


class Paged(Engine):
    """Mixed batches in order of priority, then of arrival, with preemption by recompute."""

    profile = features_but()

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.page_size = self.choose_page_size()
        self.slots = config.num_blocks * config.block_size
        pages = [self.name_page(index) for index in range(self.slots // self.page_size)]
        self.pools = [Pool(pages) for _ in range(config.ranks)]
        self.jobs = {}
        self.outputs = []
        self.excluded = {}
        self.copies = []
        self.batches = []
        self.now = 0
        self.has_answers = False

    # The calls of the suite.

    def submit(self, request):
        if self.accepts(request):
            self.jobs[request.id] = Job(request, list(request.prompt))
        else:
            self.outputs.append(Output(request.id, finish="rejected"))

    def abort(self, request_id):
        if request_id in self.jobs:
            self.retire(self.jobs[request_id])

    def reset_cache(self):
        for job in self.jobs.values():
            self.release(job)
        for pool in self.pools:
            pool.cached.clear()
        return True

    def step(self):
        self.excluded, self.batches = {}, []
        self.turn()
        step = Step(self.report(), self.free_blocks(), self.excluded)
        self.now += 1
        return step

    # Planning.

    def turn(self):
        batches = [self.plan(rank) for rank in range(self.config.ranks)]
        if any(batch.rows or batch.copies for batch in batches):
            self.batches += batches
            for batch, results in zip(batches, self.launch(batches), strict=True):
                for row, sampled in zip(batch.rows, results, strict=True):
                    self.apply(self.jobs[row.request_id], row, sampled)

    def plan(self, rank):
        rows, self.copies = [], []
        queue = self.order([job for job in self.jobs.values() if job.request.rank == rank])
        pool_is_short = False
        for index, job in enumerate(queue):
            if pool_is_short and not job.pages:
                answer = "queued"
            else:
                answer = self.hold_back(job) or self.try_row(job, rows, queue[index + 1 :])
            if isinstance(answer, Row):
                rows.append(answer)
            else:
                self.excluded[job.id] = answer
                pool_is_short |= answer == "cache-capacity"
        return Batch(rows, rank, self.kind(), self.copies)

    def try_row(self, job, rows, victims):
        """The job's next row, or the reason why it has none."""
        budget = self.config.max_batch_tokens - sum(len(row.tokens) for row in rows)
        if len(rows) >= self.config.max_batch_requests:
            return "request-limit"
        starting = not job.pages
        if starting:
            self.resume(job)
        tokens, drafts = self.next_tokens(job, budget)
        end = job.computed + len(tokens)
        fits_budget = 0 < len(tokens) <= budget
        if not (fits_budget and self.reserve(job, end + len(drafts), victims)):
            if starting:
                self.release(job)
            return "cache-capacity" if fits_budget else "token-budget"
        self.publish(job, end)
        return self.address(job, Row(job.id, job.computed, tokens + drafts, num_drafts=len(drafts)))

    def next_tokens(self, job, budget):
        tokens = job.tokens[job.computed :]
        if self.config.chunked_prefill:
            tokens = tokens[:budget]
        if job.computed + len(tokens) < len(job.tokens):
            return tokens, []
        room = min(budget - len(tokens), self.longest() - len(job.tokens))
        return tokens, list(self.propose(job)[: max(room, 0)])

    def longest(self):
        return min(self.config.max_model_len, self.slots)

    # The cache.

    def pool(self, job):
        return self.pools[job.request.rank]

    def resume(self, job):
        """Start from the longest cached prefix that leaves a token to compute."""
        pool = self.pool(job)
        for end in range(self.page_size, len(job.tokens), self.page_size):
            if job.prefix(end) not in pool.cached:
                return
            job.pages.append(pool.share(pool.cached[job.prefix(end)]))
            job.computed = end

    def publish(self, job, end):
        """Offer the full pages to others, in the very batch that fills them."""
        if self.config.prefix_cache:
            for index in range(job.computed // self.page_size, end // self.page_size):
                prefix = job.prefix((index + 1) * self.page_size)
                self.pool(job).cached.setdefault(prefix, job.pages[index])

    def reserve(self, job, length, victims):
        pool = self.pool(job)
        needed = ceil(length / self.page_size) - len(job.pages)
        while len(pool.free) < needed:
            if not self.make_room(victims):
                return False
        job.pages += [pool.take() for _ in range(needed)]
        return True

    def make_room(self, victims):
        holders = [victim for victim in victims if victim.pages]
        if holders:
            self.preempt(holders[-1])
        return bool(holders)

    def preempt(self, job):
        self.release(job)

    def release(self, job):
        self.pool(job).drop(job.pages)
        job.pages, job.computed, job.drafts = [], 0, ()

    def retire(self, job):
        self.release(self.jobs.pop(job.id))

    # Results.

    def apply(self, job, row, sampled):
        self.has_answers = True
        job.computed = row.start + len(row.tokens) - row.num_drafts
        if job.computed < len(job.tokens):
            return
        kept = []
        for token in sampled.tokens:
            job.tokens.append(token)
            if not job.finish:
                kept.append(token)
                job.finish = self.finish_of(job)
        job.computed, job.drafts = len(job.tokens) - 1, sampled.drafts
        if kept:
            self.outputs.append(Output(job.id, kept, job.finish))
        if job.finish:
            self.finished(job)

    def finish_of(self, job):
        if job.tokens[-1] == job.request.stop_token:
            return "stop"
        if len(job.tokens) == len(job.request.prompt) + job.request.max_tokens:
            return "length"
        return None

    # The plainest choice for each habit.

    def choose_page_size(self):
        return self.config.block_size

    def name_page(self, index):
        return index

    def accepts(self, request):
        return len(request.prompt) + request.max_tokens <= self.largest_request(self.config)

    def order(self, jobs):
        return sorted(jobs, key=lambda job: job.request.priority * self.config.priority)

    def hold_back(self, job):
        return None

    def propose(self, job):
        return job.drafts

    def address(self, job, row):
        return evolve(row, blocks=job.pages)

    def kind(self):
        """Until the model has answered, there are only prompts."""
        return "mixed" if self.has_answers else "prefill"

    def launch(self, batches):
        return [self.executor.run(batch) for batch in batches]

    def finished(self, job):
        self.retire(job)

    def report(self):
        outputs, self.outputs = self.outputs, []
        return outputs

    def free_blocks(self):
        return [len(pool.free) * self.page_size // self.config.block_size for pool in self.pools]
