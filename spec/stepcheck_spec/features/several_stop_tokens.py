"""The feature `several_stop_tokens`: more tokens than one can end a request.

Most chat models have two, one for the end of a turn and one for the end of the text. The config
names those that end every request, and a request may name more of its own. They add to its
`stop_token`, and the rule `output` treats them all alike.
"""

from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.ledger import Amendment


class _SeveralStopTokens(Amendment):
    def on_submit(self, tracked: TrackedRequest) -> None:
        if further := tracked.request.stop_tokens + self.ledger.config.stop_tokens:
            tracked.stop_tokens |= set(further)


MEANING = Meaning(amendment=_SeveralStopTokens)
