"""The record for an image, a video or a sound in a prompt, and what follows from its place."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

from attrs import field, frozen

from stepcheck_spec.converters import sequence
from stepcheck_spec.fields import belongs_to

_BEYOND_ANY_TOKEN = 1 << 61


@frozen
class Item:
    """The prompt holds a placeholder token at its positions, and the encoder says what is there."""

    id: str
    offset: int
    length: int
    gaps: tuple[int, ...] = field(default=(), converter=sequence, metadata=belongs_to("media"))
    """Indices within it that are plain text, such as the end of a line of patches."""

    @property
    def end(self) -> int:
        return self.offset + self.length

    @property
    def size(self) -> int:
        """What it takes of the encoder's budget and cache."""
        return self.length - len(self.gaps)

    def positions(self, start: int = 0, end: int | None = None) -> list[int]:
        """Those from `start`, and before `end`."""
        span = range(max(start, self.offset), self.end if end is None else min(end, self.end))
        gaps = set(self.gaps) if span else ()
        return [position for position in span if position - self.offset not in gaps]

    def is_cut_at(self, position: int) -> bool:
        """Whether it has positions on both sides."""
        return bool(self.positions(position) and self.positions(end=position))


def as_seen(prompt: Sequence[int], media: Iterable[Item]) -> Sequence[int]:
    """What KV depends on: the tokens, with an item's id and index in place of each placeholder."""
    if not media:
        return prompt
    seen = list(prompt)
    for item in media:
        name = int.from_bytes(blake2b(ascii(item.id).encode(), digest_size=7).digest())
        for position in item.positions(end=len(seen)):
            seen[position] = _BEYOND_ANY_TOKEN + name + position - item.offset
    return seen
