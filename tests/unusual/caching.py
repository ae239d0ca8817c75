"""Engines that take, share, move and free their blocks in unusual ways."""

from itertools import count

from attrs import evolve

from stepcheck import Config
from tests.unusual.base import Paged, features_but


class WholeLifetime(Paged):
    """Takes a request's full length at admission, and never preempts."""

    def reserve(self, job, length, victims):
        slack = (self.config.overlap + 1) * (self.config.draft_tokens + 1)
        full = len(job.request.prompt) + job.request.max_tokens + slack
        return super().reserve(job, min(full, self.slots), victims=[])


class KeepsReserve(Paged):
    """Never touches its last block, and says so through `largest_request`."""

    @classmethod
    def fit(cls, config):
        return evolve(config, num_blocks=max(config.num_blocks, 3))

    @classmethod
    def largest_request(cls, config: Config):
        return super().largest_request(evolve(config, num_blocks=config.num_blocks - 1))

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.slots -= config.block_size
        for pool in self.pools:
            pool.free.pop()

    def free_blocks(self):
        return [free + 1 for free in super().free_blocks()]

    def turn(self):
        super().turn()
        self.excluded = {
            id: "watermark" if reason == "cache-capacity" else reason
            for id, reason in self.excluded.items()
        }


class QuietFrees(Paged):
    """Frees an ended request's blocks only in a later step without a prefill."""

    quiet_steps = 1

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.ended = {}  # a job, and the quiet steps since its end

    def retire(self, job):
        self.ended[self.jobs.pop(job.id)] = 0

    def turn(self):
        earlier = list(self.ended)
        prompts = {job.id: len(job.request.prompt) for job in self.jobs.values()}
        super().turn()
        for row in (row for batch in self.batches for row in batch.rows):
            own = len(row.tokens) - row.num_drafts
            if own > 1 or row.start + own < prompts[row.request_id]:
                return
        for job in filter(self.ended.__contains__, earlier):
            self.ended[job] += 1
            if self.ended[job] == self.quiet_steps:
                self.free_ended(job)

    def free_ended(self, job):
        del self.ended[job]
        self.release(job)


class LateFrees(QuietFrees):
    """Frees at the last moment that its patience allows, unless the blocks are needed."""

    profile = features_but(patience=7)
    quiet_steps = profile.patience

    def make_room(self, victims):
        if not self.ended:
            return super().make_room(victims)
        self.free_ended(next(iter(self.ended)))
        return True


class CopyOnWrite(Paged):
    """Continues a cached prefix into a partly matching block, by copying that block."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.written = [{} for _ in self.pools]  # a page, and the prefix that ends in it

    def reset_cache(self):
        self.written = [{} for _ in self.pools]
        return super().reset_cache()

    def resume(self, job):
        super().resume(job)
        start, pool = job.computed, self.pool(job)
        ends = range(min(start + self.page_size, len(job.tokens)) - 1, start, -1)
        for end in ends if pool.free else ():
            for source, (namespace, tokens) in self.written[job.request.rank].items():
                in_this_page = len(tokens) <= start + self.page_size
                if in_this_page and (namespace, tokens[:end]) == job.prefix(end):
                    self.reserve(job, end, victims=[])
                    self.copies.append((source, job.pages[-1]))
                    job.computed = end
                    return

    def try_row(self, job, rows, victims):
        copies = len(self.copies)
        answer = super().try_row(job, rows, victims)
        if isinstance(answer, str):
            del self.copies[copies:]
        return answer

    def reserve(self, job, length, victims):
        held = len(job.pages)
        reserved = super().reserve(job, length, victims)
        for page in job.pages[held:]:
            self.written[job.request.rank].pop(page, None)
        return reserved

    def apply(self, job, row, sampled):
        end, size = row.start + len(row.tokens) - row.num_drafts, self.page_size
        for index in range(row.start // size, (end - 1) // size + 1):
            if self.config.prefix_cache:
                prefix = job.prefix(min(end, (index + 1) * size))
                self.written[job.request.rank][job.pages[index]] = prefix
        super().apply(job, row, sampled)


class RewritesSharedBlock(Paged):
    """On a full hit, computes the last token again into the block that it shares."""

    def resume(self, job):
        super().resume(job)
        page = self.pool(job).cached.get(job.prefix(len(job.tokens)))
        if page is not None and job.computed + self.page_size == len(job.tokens):
            job.pages.append(self.pool(job).share(page))
            job.computed = len(job.tokens) - 1


class Swaps(Paged):
    """Preempts by copying blocks to host memory, and later back into other blocks."""

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.host_blocks = count(10**6)
        self.swapped = {}

    def reset_cache(self):
        self.swapped.clear()
        return super().reset_cache()

    def preempt(self, job):
        host = [next(self.host_blocks) for _ in job.pages]
        self.copies += zip(job.pages, host, strict=True)
        self.swapped[job] = host, job.computed
        self.release(job)

    def resume(self, job):
        if job in self.swapped:
            job.computed = self.swapped[job][1]
        else:
            super().resume(job)

    def reserve(self, job, length, victims):
        reserved = super().reserve(job, length, victims)
        if reserved and job in self.swapped:
            self.copies += zip(self.swapped.pop(job)[0], job.pages, strict=False)
        return reserved


class Defragments(Paged):
    """Moves a block of each running request before each batch, even one that is full."""

    profile = features_but("prefix_cache", "namespace")

    def try_row(self, job, rows, victims):
        pool = self.pool(job)
        if job.pages and pool.free:
            index = self.now % len(job.pages)
            source, job.pages[index] = job.pages[index], pool.take()
            self.copies.append((source, job.pages[index]))
            pool.drop([source])
        return super().try_row(job, rows, victims)


class TrimsVictims(Paged):
    """Preempts one block at a time, so that a victim resumes from the middle."""

    def preempt(self, job):
        kept = (len(job.pages) - 1) * self.page_size
        if kept < len(job.request.prompt) and not self.config.chunked_prefill:
            self.release(job)
        else:
            self.pool(job).drop([job.pages.pop()])
            job.computed = min(job.computed, kept)


class RefusesReset(Paged):
    """Resets its cache only when idle."""

    def reset_cache(self):
        return not self.jobs and super().reset_cache()
