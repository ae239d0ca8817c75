"""The feature `stop_token`: a request names a token, and ends when the model samples it.

The rule `output` holds the engine to whatever stop tokens the ledger has for a request.
"""

from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.ledger import Amendment


class _StopToken(Amendment):
    def on_submit(self, tracked: TrackedRequest) -> None:
        if tracked.request.stop_token is not None:
            tracked.stop_tokens |= {tracked.request.stop_token}


MEANING = Meaning(amendment=_StopToken)
