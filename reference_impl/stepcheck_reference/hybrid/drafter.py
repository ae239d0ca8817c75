"""A drafter's KV, as EAGLE and MTP keep it, on top of any kind of attention.

The drafter is fed each position together with the *next* token. So two prompts that agree up to the
end of a block may still differ in it, and its hash covers one token more (see `Manager.hashes`).
The drafter also writes beyond the row, one position for each draft after the first.
"""

from attrs import evolve

from stepcheck_reference.hybrid.attention import FullAttention
from stepcheck_reference.state import RequestState
from stepcheck_spec.cache_records import Table


class Drafter(FullAttention):
    @property
    def scratch(self) -> int:
        return max(0, self.config.draft_tokens - 1)

    def reach(self, end: int) -> int:
        return min(end + self.scratch, self.config.max_model_len)

    def address(self, state: RequestState, own: int, drafts: int) -> Table:
        """Within a prefill the next token is known, and is not the one that the model samples."""
        end = state.computed + own
        following = state.tokens(end, end + 1) if end < state.prefill_end else (None,)
        table = super().address(state, own, drafts)
        return evolve(table, scratch=self.scratch, next_token=following[0])
