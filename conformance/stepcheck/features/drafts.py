"""The feature `drafts`: a decode carries guesses at its next tokens, which the model verifies.

Drafts take budget and slots that the request may never use, and so overrun every limit first.
"""

from collections.abc import Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import Fields, Support
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation

_COUNTS = (1, 1, 2, 2, 3, 5)
_MOST_WHEN_MUTATED = 3


class _Drafts(Support):
    def draw_config(self, choices: Choices) -> Fields:
        return {"draft_tokens": choices.pick(_COUNTS)}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_change_count, 1), (_end_the_model_within_the_drafts, USUAL_WEIGHT)]


def _change_count(mutant: Mutant) -> None:
    mutant.configure(draft_tokens=mutant.choices.between(0, _MOST_WHEN_MUTATED))


def _end_the_model_within_the_drafts(mutant: Mutant) -> None:
    """Make the focus's first row, with its drafts, end about at `max_model_len`."""
    length = len(mutant.requests[mutant.focus].prompt) + mutant.config.draft_tokens
    mutant.configure(max_model_len=max(2, mutant.choices.near(length)))


SUPPORT = _Drafts()
