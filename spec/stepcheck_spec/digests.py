"""What stands in for KV: a 64-bit digest of a namespace and a token prefix.

A digest is the namespace's origin plus one well-mixed term per (position, token). Being a sum, it
takes one numpy pass for a long prompt. Stored scenarios depend on these functions: the shadow model
picks its tokens from them.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stepcheck_spec.media_records import Item, as_seen

if TYPE_CHECKING:
    Digests: TypeAlias = array[int]
else:
    Digests = array  # It takes no parameter before Python 3.12.

_MASK = 2**64 - 1
_WORTH_NUMPY = 48


def _term(position: Any, token: Any) -> Any:
    """Takes two ints, or two arrays of uint64."""
    word = (token * 0x9E3779B97F4A7C15 + position * 0xD1B54A32D192ED03) & _MASK
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _MASK
    return word ^ (word >> 31)


_EARLY_POSITIONS, _SMALL_TOKENS = 2**14, 6
_SMALL_TERMS: Digests = array(
    "Q", _term(*np.indices((_EARLY_POSITIONS, _SMALL_TOKENS), dtype=np.uint64)).tobytes()
)
"""The shadow model samples only small tokens, so most terms can be looked up."""


@lru_cache(maxsize=1024)
def origin(namespace: str | None) -> int:
    """The digest of the empty prefix."""
    return int.from_bytes(blake2b(ascii(namespace).encode(), digest_size=8).digest())


def extend(digest: int, position: int, token: int) -> int:
    """The digest of a prefix of `position` tokens, once `token` follows it."""
    if 0 <= token < _SMALL_TOKENS and position < _EARLY_POSITIONS:
        return (digest + _SMALL_TERMS[position * _SMALL_TOKENS + token]) & _MASK
    term: int = _term(int(position), int(token))
    return (digest + term) & _MASK


def chain(digest: int, position: int, tokens: Sequence[int]) -> Digests:
    """The digest after each of `tokens`."""
    placed = enumerate(tokens, position)
    return array("Q", [digest := extend(digest, at, token) for at, token in placed])


def of_prompt(namespace: str | None, prompt: Sequence[int], media: Sequence[Item] = ()) -> Digests:
    """The digest after each token of a prompt."""
    prompt = as_seen(prompt, media)
    if len(prompt) < _WORTH_NUMPY:
        return chain(origin(namespace), 0, prompt)
    terms = _term(np.arange(len(prompt), dtype=np.uint64), np.asarray(array("Q", prompt)))
    return array("Q", (terms.cumsum() + np.uint64(origin(namespace))).tobytes())
