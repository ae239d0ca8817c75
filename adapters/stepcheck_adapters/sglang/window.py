"""Where a window layer reads and writes: the full pool's slots, through SGLang's own mapping."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from stepcheck_spec.cache_records import Table
from stepcheck_spec.records import Row


class Window:
    def __init__(self, runner: Any, first_block: int) -> None:
        self._ids = runner.runner_ids
        self._first_slot: int = first_block * runner.page_size
        self._page: int = runner.page_size

    def entries(self, batch: Any, rows: Sequence[Row]) -> Iterator[Table]:
        for row in rows:
            yield Table(slots=self._mapped(row.slots), write_slots=self._mapped(row.write_slots))

    def copies(self) -> list[tuple[int, int]]:
        return []

    def _mapped(self, slots: Sequence[int] | None) -> list[int | None]:
        """The first page is padding, to which a slot maps once its window has been freed."""
        mapped = self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, torch.tensor(slots)).tolist()
        return [self._first_slot + slot if slot >= self._page else None for slot in mapped]
