"""Times the steps of a run, and measures what its clients and its ranks went through."""

from collections import Counter, defaultdict
from operator import attrgetter

from stepcheck.run.runner import Observer
from stepcheck.workload.figures import Figures
from stepcheck.workload.sender import Sender
from stepcheck.workload.statistics import Histogram, Series, Stairs
from stepcheck.workload.timing import Cost, Timeline
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Event, Ran, Stepped, Submitted
from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Batch, Config, Output, Request, Row, Step

FIRST_TOKEN, THROUGHPUT, ROWLESS, BUDGET_USE, POOL_USE = (
    "first-token",
    "throughput",
    "rowless",
    "budget-use",
    "pool-use",
)
"""The names of the curves. Each is taken over what its figure is a mean of: time, or steps."""
_UNSENT, _UNEXPLAINED = "not yet submitted", "no reason given"
_BEHIND = "behind a batch in flight"
_AN_INSTANT = 1e-9
_reason = attrgetter("reason")


class Meter(Observer):
    """It stops with the workload. The suite's checks after that are no part of the figures."""

    def __init__(self, config: Config, cost: Cost, sender: Sender) -> None:
        self.output_tokens = 0
        self._over_time = Series((THROUGHPUT, ROWLESS))
        self._budget_use = Series((BUDGET_USE,), finest=1)
        self._pool_use = Series((POOL_USE,), finest=1)
        self._config, self._sender = config, sender
        self._timeline = Timeline(cost, config.overlap)
        self._totals: Counter[str] = Counter()
        self._placeholders = [0] * config.ranks
        self._pool_sum = self._pool_peak = 0.0
        self._first, self._between = Histogram(), Histogram()
        self._waiting: defaultdict[str, float] = defaultdict(float)
        self._arrived: dict[str, float] = {}
        """The requests that have had no token yet."""
        self._heard: dict[str, float] = {}
        """When each of the others had its latest."""
        self._recomputing: dict[str, int] = {}
        """Where the latest row ended, of each request that is behind its furthest."""

    @property
    def done(self) -> bool:
        sent_all = self._totals["requests"] == len(self._sender.workload)
        return sent_all and not (self._arrived or self._heard)

    def saw(self, event: Event, checker: Checker) -> None:
        ledger = checker.ledger
        if self.done:
            return
        match event:
            case Ran(batch):
                self._hear_batch(batch, ledger)
            case Stepped(step):
                self._hear_step(step, ledger)
            case Submitted(request):
                self._hear_request(request)

    def figures(self) -> Figures:
        totals, seconds = self._totals, self._sender.now
        lanes = totals["steps"] * self._config.ranks or 1
        worst = [each.quantile(1) for each in (self._first, self._between)]
        counted = totals["counted"]
        return Figures(
            requests=totals["requests"],
            refused=totals["refused"],
            prompt_tokens=totals["prompt"],
            output_tokens=self.output_tokens,
            steps=totals["steps"],
            rows=totals["rows"],
            modelled_seconds=seconds,
            tokens_per_second=self.output_tokens / (seconds or 1),
            first_token_median=self._first.quantile(0.5),
            first_token_p99=self._first.quantile(0.99),
            between_tokens_median=self._between.quantile(0.5),
            between_tokens_p99=self._between.quantile(0.99),
            longest_wait=max(filter(None, worst), default=None),
            preemptions=totals["preemptions"],
            recomputed_tokens=totals["recomputed"],
            prefix_hit_rate=totals["cached"] / (totals["started"] or 1),
            budget_use=totals["tokens"] / (lanes * self._config.max_batch_tokens),
            pool_use=self._pool_sum / counted if counted else None,
            pool_use_peak=self._pool_peak if counted else None,
            placeholder_steps=self._placeholders,
            waiting_seconds={why: each for why, each in sorted(self._waiting.items()) if each},
        )

    def plots(self) -> dict[str, Stairs]:
        curves = {
            FIRST_TOKEN: self._first.percentiles(),
            **self._over_time.stairs(self._sender.now),
            **self._budget_use.stairs(self._totals["steps"]),
            **self._pool_use.stairs(self._totals["counted"]),
        }
        return {name: curve for name, curve in curves.items() if curve}

    def _hear_request(self, request: Request) -> None:
        now, arrival = self._sender.now, self._sender.arrivals[request.id]
        self._totals.update(requests=1, prompt=len(request.prompt))
        self._arrived[request.id] = arrival
        self._waiting[_UNSENT] += now - arrival
        self._waiting[_BEHIND] += self._timeline.next_start(now) - now

    def _hear_batch(self, batch: Batch, ledger: Ledger) -> None:
        ran = ledger.examine(batch)
        for checked in ran.novel:
            if checked.row.start != checked.tracked.furthest or not checked.row.start:
                self._hear_jump(checked.row, checked.tracked)
        self._timeline.add(ran)

    def _hear_jump(self, row: Row, tracked: TrackedRequest) -> None:
        """A first row, or one that does not begin where the request had got to."""
        end, totals = row.start + len(row.tokens) - row.num_drafts, self._totals
        if not tracked.furthest:
            totals.update(started=len(tracked.request.prompt), cached=row.start)
        totals["preemptions"] += row.start < self._recomputing.pop(tracked.id, tracked.furthest)
        totals["recomputed"] += max(min(end, tracked.furthest) - row.start, 0)
        if end < tracked.furthest:
            self._recomputing[tracked.id] = end

    def _hear_step(self, step: Step, ledger: Ledger) -> None:
        config, sender, totals = self._config, self._sender, self._totals
        start = sender.now
        rows = tokens = 0
        for rank in ledger.ranks:
            rows, tokens = rows + rank.rows, tokens + rank.tokens
            self._placeholders[rank.index] += bool(rank.batches) and not rank.rows
        totals["steps"] += 1
        totals["rows"] += rows
        totals["tokens"] += tokens
        rowless = max(len(ledger.open) - rows, 0)
        self._hear_reasons(step, rowless, self._timeline.launch(start))
        waiting = rowless + sender.backlog
        emitted = self._hear_outputs(step.outputs, ledger)
        sender.now = self._timeline.finish()
        seconds = max(sender.now - start, _AN_INSTANT)
        budget = 100 * tokens / (config.max_batch_tokens * config.ranks)
        self._over_time.add(start, seconds, emitted / seconds, waiting)
        self._budget_use.add(totals["steps"] - 1, 1, budget)
        self._hear_pool(step)

    def _hear_reasons(self, step: Step, rowless: int, seconds: float) -> None:
        if step.excluded:
            for reason, requests in Counter(map(_reason, step.excluded.values())).items():
                self._waiting[str(reason)] += requests * seconds
        self._waiting[_UNEXPLAINED] += max(rowless - len(step.excluded), 0) * seconds

    def _hear_pool(self, step: Step) -> None:
        if not step.free_blocks:
            return
        pool, free = self._config.num_blocks, step.free_blocks
        share = 1 - sum(free) / (pool * len(free))
        self._pool_peak = max(self._pool_peak, 1 - min(free) / pool)
        self._pool_sum += share
        self._pool_use.add(self._totals["counted"], 1, 100 * share)
        self._totals["counted"] += 1

    def _hear_outputs(self, outputs: tuple[Output, ...], ledger: Ledger) -> int:
        heard, heard_at = self._heard, self._timeline.heard_at
        emitted, gaps = 0, []
        for output in outputs:
            id = output.request_id
            if not (tracked := ledger.open.get(id)):
                continue
            now = heard_at(id, tracked.history.settled + len(output.tokens) - 1)
            if output.tokens:
                emitted += len(output.tokens)
                if id in heard:
                    gaps.append(now - heard[id])
                elif id in self._arrived:
                    self._first.add(now - self._arrived.pop(id))
                heard[id] = now
            if output.finish:
                self._hear_finish(output, tracked, now)
        for gap in set(gaps):
            self._between.add(gap, gaps.count(gap))
        self.output_tokens += emitted
        return emitted

    def _hear_finish(self, output: Output, tracked: TrackedRequest, now: float) -> None:
        for notes in (self._heard, self._arrived, self._recomputing):
            notes.pop(output.request_id, None)
        self._sender.ended(output.request_id, now)
        if tracked.reported + len(output.tokens) < tracked.request.max_tokens:
            self._totals["refused"] += 1
