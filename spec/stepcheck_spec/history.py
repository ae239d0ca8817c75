"""A request's own tokens: its prompt, then what the model sampled for it."""

from collections.abc import Sequence

from stepcheck_spec import digests
from stepcheck_spec.records import Request, Row


class History:
    """The tokens of one request, and the KV digest that belongs at each position.

    A real sampler may answer the same prefix differently when it is recomputed. The engine may
    then go on with either answer, so the one that is not being followed is kept as a rival.
    """

    __slots__ = ("_origin", "_rivals", "digests", "settled", "tokens")

    def __init__(self, request: Request) -> None:
        self.tokens = list(request.prompt)
        self.digests = digests.of_prompt(request.namespace, request.prompt, request.media)
        self.settled = len(request.prompt)
        """The prompt and the reported tokens, which nothing can replace."""
        self._origin = digests.origin(request.namespace)
        self._rivals: set[int] = set()

    def digest_before(self, position: int) -> int:
        return self.digests[position - 1] if position else self._origin

    def digests_of(self, row: Row) -> digests.Digests:
        """The KV of each token of a row that carries this request's own tokens, and drafts."""
        own = len(row.tokens) - row.num_drafts
        values = self.digests[row.start : row.start + own]
        if row.num_drafts:
            values += digests.chain(values[-1], row.start + own, row.tokens[own:])
        return values

    def record(self, position: int, sampled: Sequence[int]) -> int | None:
        """Note what the model sampled, from `position` on. Returns where new positions begin."""
        known = len(self.tokens)
        if position == known >= self.settled and len(sampled) == 1:
            self.digests.append(digests.extend(self.digests[-1], position, sampled[0]))
            self.tokens.append(sampled[0])
            return known
        for at, token in enumerate(sampled, position):
            if at < len(self.tokens) and self.tokens[at] == token:
                continue
            if at < self.settled:
                break
            self._follow(at, token)
        return known if len(self.tokens) > known else None

    def settle(self, reported: tuple[int, ...]) -> bool:
        """Take an output if it is the next token alone, and say whether it was."""
        at = self.settled
        if at < len(self.tokens) and reported == (self.tokens[at],):
            self.settled = at + 1
            return True
        return False

    def first_foreign(self, start: int, tokens: Sequence[int]) -> int | None:
        """The first position at which `tokens` are not the request's own, if there is one."""
        if self.tokens[start : start + len(tokens)] == list(tokens):
            return None
        for at, token in enumerate(tokens, start):
            if at < len(self.tokens) and self.tokens[at] == token:
                continue
            if not self._is_rival(at, token):
                return at
            self._follow(at, token)
        return None

    def _is_rival(self, position: int, token: int) -> bool:
        if not self._rivals or not self.settled <= position <= len(self.tokens):
            return False
        return digests.extend(self.digest_before(position), position, token) in self._rivals

    def _follow(self, position: int, token: int) -> None:
        if position < len(self.tokens):
            self._rivals.update(self.digests[position:])
            del self.tokens[position:], self.digests[position:]
        self.digests.append(digests.extend(self.digests[-1], position, token))
        self.tokens.append(token)
