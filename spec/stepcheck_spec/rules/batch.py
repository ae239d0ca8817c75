"""Rules that judge one batch by its rows."""

from typing import ClassVar

from stepcheck_spec.facts import CheckedBatch, TrackedRequest
from stepcheck_spec.records import Batch, Row
from stepcheck_spec.rules.base import Limit, Rule, count


class BatchShape(Rule):
    """A batch is one that a model could run."""

    id = "batch-shape"
    clauses: ClassVar = {
        "request": "A row names a submitted request of the batch's rank.",
        "once": "A request has at most one row in a batch.",
        "empty": "A row has at least one token that is no draft.",
        "tokens": "Those tokens are the request's own at those positions.",
        "drafts": "A row has between 0 and `draft_tokens` drafts.",
        "model-length": "A row ends within `max_model_len`, drafts included.",
        "whole-prompt": "Without chunked prefill, a row reaches the end of the prompt.",
    }
    exercised_when = "a batch had a row"

    def on_batch(self, ran: CheckedBatch) -> None:
        batch = ran.batch
        if not 0 <= batch.rank < self.run.config.ranks:
            ranks = count(self.run.config.ranks, "rank")
            self.fail(
                "request",
                f"a batch ran on rank {batch.rank}, and there is only {ranks}.",
                ranks=[batch.rank],
            )
        self.exercised |= bool(batch.rows)
        if len({checked.tracked for checked in ran.rows}) < len(batch.rows):
            self._find_the_stray(batch)
        for checked in ran.novel:
            self._check_extent(checked.row, checked.tracked)

    def _find_the_stray(self, batch: Batch) -> None:
        """Some row makes no sense, or is its request's second."""
        seen: set[str] = set()
        for row in batch.rows:
            if row.request_id in self.run.forgotten:
                continue  # Whether it may still run is for `reclaim` to judge.
            tracked = self._life(row, batch.rank)
            if row.request_id in seen:
                self.fail("once", f"request {tracked.id} has two rows in one batch.", tracked.id)
            seen.add(row.request_id)
            self._check_extent(row, tracked)
            self._check_tokens(row, tracked)

    def _life(self, row: Row, rank: int) -> TrackedRequest:
        tracked = self.run.requests.get(row.request_id)
        if tracked is None:
            self.fail(
                "request",
                f"a row names {row.request_id!r}, which was never submitted.",
                named=[row.request_id],
            )
        if rank not in tracked.homes:
            home = tracked.request.rank
            self.fail(
                "request",
                f"request {tracked.id} of rank {home} ran on rank {rank}.",
                tracked.id,
                ranks=[home, rank],
            )
        return tracked

    def _check_extent(self, row: Row, tracked: TrackedRequest) -> None:
        config = self.run.config
        end, limit = row.start + len(row.tokens), None
        if not row.tokens or len(row.tokens) <= row.num_drafts:
            clause, problem = "empty", "no token" + (" but drafts" if row.tokens else "")
        elif not 0 <= row.num_drafts <= config.draft_tokens:
            clause, limit = "drafts", Limit("draft_tokens")
            problem = f"{count(row.num_drafts, 'draft')}, and draft_tokens is {config.draft_tokens}"
        elif end > config.max_model_len:
            clause, limit = "model-length", Limit("max_model_len")
            problem = f"position {end - 1}, and max_model_len is {config.max_model_len}"
        elif not self.run.splits_prompts and end - row.num_drafts < len(tracked.request.prompt):
            clause = "whole-prompt"
            problem = (
                f"the prompt only up to {end - row.num_drafts} of its "
                f"{len(tracked.request.prompt)} tokens, and chunked prefill is off"
            )
        else:
            return
        self.fail(
            clause, f"the row of request {tracked.id} has {problem}.", tracked.id, limit=limit
        )

    def _check_tokens(self, row: Row, tracked: TrackedRequest) -> None:
        if row.start < 0:
            self.fail(
                "tokens", f"the row of request {tracked.id} starts at {row.start}.", tracked.id
            )
        own = tracked.history.tokens
        at = tracked.history.first_foreign(
            row.start, row.tokens[: len(row.tokens) - row.num_drafts]
        )
        if at is not None:
            truth = f"its token is {own[at]}" if at < len(own) else "nothing has been sampled yet"
            self.fail(
                "tokens",
                f"request {tracked.id} was fed token {row.tokens[at - row.start]} "
                f"at position {at}, where {truth}.",
                tracked.id,
            )


class TokenBudget(Rule):
    """The token budget is never exceeded."""

    id = "token-budget"
    clauses: ClassVar = {
        "budget": "A batch has at most `max_batch_tokens` tokens, drafts included.",
    }
    exercised_when = "more work was ready on a rank than the budget holds"

    def on_batch(self, ran: CheckedBatch) -> None:
        budget = self.run.config.max_batch_tokens
        if ran.tokens > budget:
            rows = ran.batch.rows
            shares = " + ".join(f"{len(row.tokens)} for {row.request_id}" for row in rows)
            self.fail(
                "budget",
                f"a batch has {ran.tokens} tokens ({shares}), and the budget is {budget}.",
                *(row.request_id for row in rows),
                limit=Limit("max_batch_tokens", ran.batch.rank),
            )
        if ran.rows and not self.exercised:
            self.exercised = self._ready(ran.batch.rank) > budget

    def _ready(self, rank: int) -> int:
        return sum(
            1 + self.run.config.draft_tokens
            if tracked.prefilled
            else len(tracked.request.prompt) - tracked.furthest
            for tracked in self.run.ranks[rank].open.values()
            if tracked.fits
        )


class RequestLimit(Rule):
    """The request limit is never exceeded."""

    id = "request-limit"
    clauses: ClassVar = {"limit": "A batch has at most `max_batch_requests` rows."}
    exercised_when = "a rank ran a batch with more requests open than the limit"

    def on_batch(self, ran: CheckedBatch) -> None:
        limit = self.run.config.max_batch_requests
        if len(ran.batch.rows) > limit:
            ids = [row.request_id for row in ran.batch.rows]
            names = ", ".join(map(str, ids))
            self.fail(
                "limit",
                f"a batch has {len(ids)} rows ({names}), and the limit is {limit}.",
                *ids,
                limit=Limit("max_batch_requests", ran.batch.rank),
            )
        if ran.rows and not self.exercised:
            requests = self.run.ranks[ran.batch.rank].open.values()
            self.exercised = (
                len(requests) > limit and sum(tracked.fits for tracked in requests) > limit
            )
