"""Which Mamba states a forward pass reads and saves, as SGLang's Mamba2 backend tells its kernels.

The scheduler's own idea of a checkpoint's length is never asked, since the two may disagree.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend

from stepcheck_adapters.rows import KernelError
from stepcheck_spec.cache_records import State
from stepcheck_spec.records import Row

_NEVER_WRITTEN = -1
"""A copy from it erases."""


class States:
    def __init__(self, runner: Any, first_block: int) -> None:
        self._runner, self._first = runner, first_block
        self._backend = Mamba2AttnBackend(runner)
        self._copies: list[tuple[int, int]] = []
        # Both the scheduler and the runner move states, and both through the pool.
        pool = runner.token_to_kv_pool_allocator.state.pool
        self._copy, self._clear = pool.copy_from, pool.clear_slots
        pool.copy_from, pool.clear_slots = self._note_copy, self._note_clear

    def entries(self, batch: Any, rows: Sequence[Row]) -> Iterator[State]:
        self._runner._maybe_execute_deferred_mamba_cow_and_clear(batch)
        self._backend.init_forward_metadata(batch)
        metadata = self._backend.forward_metadata
        running = self._blocks(metadata.mamba_cache_indices)
        prefills = metadata.mixed_metadata
        resumes = prefills.has_initial_states.tolist() if prefills else [True] * len(rows)
        ends = list(accumulate(len(row.tokens) for row in rows))
        saves = [*zip(ends, running, strict=True), *self._checkpoints(batch, metadata, ends)]
        if astray := [after for after, _ in saves if not 0 < after <= ends[-1]]:
            raise KernelError(f"states are saved after {astray} of a batch's {ends[-1]} tokens")
        for row, end, block, resumed in zip(rows, ends, running, resumes, strict=True):
            first = end - len(row.tokens)
            own = [(row.start + after - first, to) for after, to in saves if first < after <= end]
            yield State(read=block if resumed else None, writes=own)

    def copies(self) -> list[tuple[int, int]]:
        """Those since the last call."""
        copies, self._copies = self._copies, []
        return copies

    def _checkpoints(self, batch: Any, metadata: Any, ends: list[int]) -> list[tuple[int, int]]:
        """After how many of the batch's tokens each is taken, and its block."""
        if not metadata.has_mamba_track_mask:
            return []
        targets = self._blocks(metadata.mamba_track_indices)
        tracked = batch.mamba_track_mask.nonzero().flatten().tolist()
        if metadata.num_decodes:
            return [(ends[row], targets[row]) for row in tracked]
        end_of = dict(zip(metadata.mamba_cache_indices.tolist(), ends, strict=True))
        lengths = [
            *(end_of[source] for source in metadata.track_ssm_final_src.tolist()),
            *(metadata.track_ssm_h_src * self._backend.mamba_chunk_size).tolist(),
            *metadata.track_ssm_end_locs.tolist(),
        ]
        slots = metadata.track_ssm_final_dst, metadata.track_ssm_h_dst
        blocks = self._blocks(torch.cat([*slots, metadata.track_ssm_recompute_dst]))
        saves = sorted(zip(lengths, blocks, strict=True))
        last_inputs = metadata.track_conv_indices[:, -1].tolist()
        convolved = [
            (last + 1, targets[row]) for last, row in zip(last_inputs, tracked, strict=True)
        ]
        if convolved != saves:
            raise KernelError(f"the convolution is saved as {convolved}, and the state as {saves}")
        return saves

    def _note_copy(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        self._copy(sources, destinations)
        read, written = self._blocks(sources), self._blocks(destinations)
        if both := set(read) & set(written):
            raise KernelError(f"one copy both reads and writes the states in {sorted(both)}")
        self._copies += zip(read, written, strict=True)

    def _note_clear(self, slots: torch.Tensor) -> None:
        self._clear(slots)
        self._copies += [(_NEVER_WRITTEN, block) for block in self._blocks(slots)]

    def _blocks(self, slots: torch.Tensor) -> list[int]:
        return [self._first + slot for slot in slots.flatten().tolist()]
