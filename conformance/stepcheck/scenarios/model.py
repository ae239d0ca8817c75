"""The model that the suite plays: no weights, only fixed functions of the namespace and the prefix.

Stored scenarios rely on these functions, so changing one needs a new scenario format.
"""

from collections.abc import Sequence

from stepcheck_spec import digests
from stepcheck_spec.facts import CheckedRow
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Batch, Sampled

VOCABULARY = (2, 3, 4, 5)
"""So small that one request's outputs often continue another's prompt."""
DRAFT_ACCEPTANCE = 5 / 8
_DRAWS = 2**35
"""A digest's remainder by this decides whether a draft is right."""
_ALONE = {token: Sampled((token,)) for token in VOCABULARY}


def next_token(digest: int) -> int:
    # Digests are sums, so two that are close stay close. Unmixed, they would answer alike.
    return VOCABULARY[((digest ^ digest >> 32) * 0x9E3779B97F4A7C15 >> 62) & 3]


def continuation(
    namespace: str | None, prompt: tuple[int, ...], count: int, media: Sequence[Item] = ()
) -> tuple[int, ...]:
    """The first `count` tokens that the model answers to a prompt."""
    digest, tokens = digests.of_prompt(namespace, prompt, media)[-1], []
    for position in range(len(prompt), len(prompt) + count):
        tokens.append(next_token(digest))
        digest = digests.extend(digest, position, tokens[-1])
    return tuple(tokens)


def answer(
    batch: Batch, ledger: Ledger, acceptance: float = DRAFT_ACCEPTANCE
) -> tuple[Sampled, ...]:
    """One result per row, for a row that makes no sense too."""
    wanted = ledger.config.draft_tokens
    results = [Sampled(VOCABULARY[:1], VOCABULARY[:1] * wanted)] * len(batch.rows)
    for checked in ledger.examine(batch).rows:
        digest = checked.tracked.history.digests[checked.own_end - 1]
        if wanted or checked.row.num_drafts:
            results[checked.index] = _with_drafts(checked, digest, wanted, acceptance)
        else:
            results[checked.index] = _ALONE[next_token(digest)]
    return tuple(results)


def _with_drafts(checked: CheckedRow, digest: int, wanted: int, acceptance: float) -> Sampled:
    row, position = checked.row, checked.own_end
    tokens = [next_token(digest)]
    for draft in row.tokens[position - row.start :]:
        if draft != tokens[-1]:
            break
        digest = digests.extend(digest, position, draft)
        position += 1
        tokens.append(next_token(digest))
    return Sampled(tuple(tokens), _propose(digest, position, tokens[-1], wanted, acceptance))


def _propose(
    digest: int, position: int, token: int, count: int, acceptance: float
) -> tuple[int, ...]:
    """Drafts to follow `token`. Each is right with the chance `acceptance`."""
    drafts = []
    for at in range(position, position + count):
        digest = digests.extend(digest, at, token)
        token = next_token(digest)
        if digest % _DRAWS >= acceptance * _DRAWS:
            token ^= 1
        drafts.append(token)
    return tuple(drafts)
