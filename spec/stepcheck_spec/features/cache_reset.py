"""The feature `cache_reset`: the client asks the engine to forget all KV, as new weights require.

The engine may refuse. If it agrees, `kv-integrity` counts every slot as unwritten from then on.
Either way, `prefix-reuse` expects no hit on what came before.
"""

from attrs import frozen

from stepcheck_spec.events import Action
from stepcheck_spec.features.meaning import Meaning


@frozen
class CacheReset(Action):
    """The engine answered a cache reset."""

    name = "reset"
    method = "reset_cache"
    answer = "voided"

    voided: bool


MEANING = Meaning(actions=(CacheReset,))
