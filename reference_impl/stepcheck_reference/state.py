"""What a scheduler knows about one request, from its submission to its end."""

from collections.abc import Sequence

from attrs import Factory, define, evolve

from stepcheck_spec.media_records import as_seen
from stepcheck_spec.records import Finish, Output, Request, Sampled


@define(eq=False)
class RequestState:
    """A request outlives every batch that it is in. Preemption takes its KV, never its tokens."""

    request: Request
    place: tuple[int, int]
    """Its urgency, then its arrival. Both queues are sorted by it."""
    stop_tokens: frozenset[int | None] = frozenset()
    """Its own, and the engine's."""
    output: list[int] = Factory(list)
    drafts: tuple[int, ...] = ()
    """Guesses at what follows `output`."""
    finish: Finish | None = None

    blocks: tuple[int, ...] = ()
    """The block table: empty while it waits. A tuple, so that rows share it without a copy."""
    computed: int = 0
    """The positions whose KV is written, or will be before any later batch reads it."""
    prefill_end: int = 0
    """The length at admission: the prompt and, after a preemption, the output so far."""
    hashes: list[bytes] = Factory(list)
    """The names of its whole blocks in the prefix cache, as far as they were needed."""
    published: int = 0
    """How many of its blocks the prefix cache has been offered."""

    in_flight: int = 0
    """Launched rows whose tokens are not in `output` yet."""
    newest: tuple[Sequence[Sampled], int] = ((), 0)
    """Where the last of them will be answered: a batch's results, and the row."""

    @property
    def length(self) -> int:
        """How many tokens are known. The newest has no KV until the next row computes it."""
        return len(self.request.prompt) + len(self.output)

    @property
    def running(self) -> bool:
        return self.prefill_end > 0

    @property
    def decoding(self) -> bool:
        return 0 < self.prefill_end <= self.computed

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may ask for, beyond those in flight."""
        return self.request.max_tokens - len(self.output) - self.in_flight

    def tokens(self, start: int, end: int) -> tuple[int, ...]:
        """A slice of the prompt followed by the output."""
        prompt = self.request.prompt
        output = self.output[max(start - len(prompt), 0) : max(end - len(prompt), 0)]
        return prompt[start:end] + tuple(output)

    def identity(self, start: int, end: int) -> Sequence[int]:
        """The same as KV depends on it. Two pictures have equal tokens, and must not share KV."""
        media = [evolve(item, offset=item.offset - start) for item in self.request.media]
        return as_seen(self.tokens(start, end), media)

    def accept(self, sampled: Sampled) -> Output:
        """Take the result of its oldest row in flight, up to the token that ends it."""
        self.in_flight -= 1
        self.drafts = sampled.drafts
        if self.running:
            # Only accepted drafts count as computed. The next row overwrites the others,
            # and that is all there is to a rollback.
            self.computed += len(sampled.tokens) - 1
        reported = len(self.output)
        for token in sampled.tokens:
            self.output.append(token)
            if token in self.stop_tokens:
                self.finish = Finish.STOP
                break
            if len(self.output) == self.request.max_tokens:
                self.finish = Finish.LENGTH
                break
        return Output(self.request.id, tuple(self.output[reported:]), self.finish)
