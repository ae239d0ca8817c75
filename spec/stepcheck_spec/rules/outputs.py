"""Rules about what the client hears."""

from typing import ClassVar, NoReturn

from attrs import define, field

from stepcheck_spec.facts import CheckedStep, Report, TrackedRequest
from stepcheck_spec.records import Feature, Finish
from stepcheck_spec.rules.base import Rule, count

_REFUSALS = (Finish.REJECTED, Finish.LENGTH)


class Outputs(Rule):
    """A client gets the model's tokens, all of them, and then one finish."""

    id = "output"
    clauses: ClassVar = {
        "sampled": (
            "Each token reported was sampled before, for that request, at that position, "
            "after the same earlier tokens."
        ),
        "overrun": "The tokens end at the stop token, which is included, or at `max_tokens`.",
        "reason": (
            "The finish is `stop` or `length` accordingly, or either if both hold. An aborted "
            "request may stop early, and need not report a finish. "
            "An early `rejected` or `length` is for `refusal` to judge."
        ),
        "once": "The finish is reported once, last.",
    }
    exercised_when = "a token was reported"

    def on_step(self, step: CheckedStep) -> None:
        self.exercised |= step.routine > 0
        for report in step.reports:
            tracked, name = report.tracked, report.request_id
            if report.after_finish:
                what = "more tokens" if report.tokens else "a second finish"
                self.fail("once", f"request {name} reported {what} after its finish.", name)
            if tracked is None:
                if name not in self.run.forgotten:
                    message = f"an output names {name!r}, which was never submitted."
                    self.fail("sampled", message, named=[name])
                continue
            if report.foreign is not None:
                self._foreign(tracked, report, report.foreign)
            if report.tokens:
                self.exercised = True
                self._check_overrun(tracked, report)
            if report.finish:
                self._check_reason(tracked, report)

    def _foreign(self, tracked: TrackedRequest, report: Report, at: int) -> NoReturn:
        own = tracked.history.tokens
        token = report.tokens[at - len(tracked.request.prompt) - report.offset]
        truth = f"the model sampled {own[at]}" if at < len(own) else "nothing has been sampled"
        message = f"request {tracked.id} reported token {token} for position {at}, where {truth}."
        self.fail("sampled", message, tracked.id)

    def _check_overrun(self, tracked: TrackedRequest, report: Report) -> None:
        request, total = tracked.request, report.offset + len(report.tokens)
        if total > request.max_tokens:
            most = request.max_tokens
            message = f"request {tracked.id} reported {total} tokens, and max_tokens is {most}."
            self.fail("overrun", message, tracked.id)
        if not tracked.stop_tokens:
            return
        followed = [_latest_token(tracked, report.offset), *report.tokens[:-1]]
        for token in followed:
            if token in tracked.stop_tokens:
                message = f"request {tracked.id} reported tokens after its stop token {token}."
                self.fail("overrun", message, tracked.id)

    def _check_reason(self, tracked: TrackedRequest, report: Report) -> None:
        due = _finishes_due(tracked, report)
        if report.finish in due:
            return
        if isinstance(report.finish, Finish):
            if tracked.aborted_at is not None:
                return
            if report.finish is Finish.FAILED and self.run.may_fail(tracked):
                return
            if report.finish in _REFUSALS and (not due or not tracked.fits):
                return
        right = " or ".join(f"'{finish}'" for finish in due)
        truth = f"the reason is {right}" if due else "it had no reason to end"
        tokens = count(report.offset + len(report.tokens), "token")
        message = (
            f"request {tracked.id} finished with '{report.finish}' after {tokens}, but {truth}."
        )
        self.fail("reason", message, tracked.id)


class Refusal(Rule):
    """What fits is served."""

    id = "refusal"
    clauses: ClassVar = {
        "rejected": "A request that fits is never rejected.",
        "cut-short": (
            "Nor does it end with `length` before `max_tokens`. One that does not fit may be "
            "served, or ended at any point with `rejected` or `length`."
        ),
    }
    exercised_when = "a request that fits reported its finish"

    def on_step(self, step: CheckedStep) -> None:
        for report in step.finishes:
            tracked = report.tracked
            if not (tracked and tracked.fits and tracked.aborted_at is None):
                continue
            self.exercised = True
            if report.finish not in _REFUSALS or _finishes_due(tracked, report):
                continue
            request = tracked.request
            if report.finish == Finish.REJECTED:
                clause, what = "rejected", "was rejected"
            else:
                clause, what = (
                    "cut-short",
                    f"was cut short after {count(tracked.reported, 'token')}",
                )
            self.fail(
                clause,
                f"request {tracked.id} {what}, although it fits: a prompt of {len(request.prompt)} "
                f"plus max_tokens {request.max_tokens} is within {self.run.largest_request}.",
                tracked.id,
            )


@define(eq=False)
class NoTokenAfterAbort(Rule):
    """A client that has given up hears no more tokens."""

    id = "no-token-after-abort"
    needs = Feature.ABORT
    clauses: ClassVar = {"token": "No step reports a token of a request that was aborted before."}
    exercised_when = "a request was aborted after the last row of its prompt"

    _decoding: list[TrackedRequest] = field(factory=list)

    def on_step(self, step: CheckedStep) -> None:
        for report in step.reports:
            if report.tokens and report.tracked and report.tracked.aborted_at is not None:
                name, tokens = report.request_id, count(len(report.tokens), "token")
                self.fail("token", f"request {name} reported {tokens} after its abort.", name)
        if not self.exercised:
            self.exercised = any(tracked.aborted_at is not None for tracked in self._decoding)
            rows = (row for rank in self.run.ranks for ran in rank.batches for row in ran.rows)
            self._decoding = [checked.tracked for checked in rows if checked.tracked.prefilled]


def _latest_token(tracked: TrackedRequest, reported: int) -> int | None:
    """The last of the first `reported` outputs, if there is one."""
    end, tokens = len(tracked.request.prompt) + reported, tracked.history.tokens
    return tokens[end - 1] if reported and end <= len(tokens) else None


def _finishes_due(tracked: TrackedRequest, report: Report) -> list[Finish]:
    total = report.offset + len(report.tokens)
    holds = {
        Finish.STOP: _latest_token(tracked, total) in tracked.stop_tokens,
        Finish.LENGTH: total >= tracked.request.max_tokens,
    }
    return [finish for finish in holds if holds[finish]]
