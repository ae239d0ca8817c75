"""One rank's side of the device: its pools, tables and graphs, and the forward pass over them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from attrs import frozen
from torch import Tensor

from stepcheck_kernels import write_kv
from stepcheck_kernels.tiling import Heads
from stepcheck_reference.torch.board import Board
from stepcheck_reference.torch.cache import Addresses, PagedCache
from stepcheck_reference.torch.drafts import Drafter
from stepcheck_reference.torch.graphs import Graphs
from stepcheck_reference.torch.inputs import Shape, View
from stepcheck_reference.torch.layout import CacheLayout
from stepcheck_reference.torch.model import LayerCache, Llama
from stepcheck_reference.torch.pool import Pool
from stepcheck_reference.torch.rows import Rows
from stepcheck_reference.torch.tables import Lines
from stepcheck_spec.records import Config


@frozen(eq=False)
class Pass:
    """A forward pass that has been launched."""

    hidden: Tensor
    lines: np.ndarray
    """Of each row."""
    _cache: PagedCache
    _addresses: Addresses

    def contexts(self, rows: np.ndarray, lengths: np.ndarray) -> Tensor:
        """The first tokens of some rows' requests. Each repeats its last to fill its line."""
        return self._cache.contexts(self._addresses.tables, self.lines[rows], lengths)


class Worker:
    def __init__(
        self, model: Llama, config: Config, layouts: Sequence[CacheLayout], board: Board
    ) -> None:
        """The first of `layouts` reaches furthest back, so it also keeps each slot's token."""
        self._model, self._config, self._board = model, config, board
        self._lines = Lines(min(config.max_batch_requests, config.num_blocks))
        self.drafter = Drafter(config, self._lines.count) if config.draft_tokens else None
        pools = {
            key: _pool(model, [layout for layout in layouts if layout.pool == key])
            for key in {layout.pool for layout in layouts}
        }
        self._pools = list(pools.values())
        self._caches = [
            PagedCache(layout, pools[layout.pool], self._lines.count, config.max_model_len)
            for layout in layouts
        ]
        windows = model.config.layer_windows
        self._views = [
            (number, window)
            for number, layout in enumerate(layouts)
            for window in dict.fromkeys(windows[layer] for layer in layout.layers)
        ]
        """A cache's number and a window, for each `View` of a shape."""
        self._forget_graphs()

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """A block may be anywhere, so each pool makes the copies that touch a block it has seen."""
        for pool in self._pools:
            frames = pool.frames
            pairs = [[frames[at] for at in pair] for pair in copies if frames.keys() & set(pair)]
            if pool.make_room():
                self._forget_graphs()
            if pairs:
                pool.copy(pairs, pool.frame_size)

    def forget_requests(self) -> None:
        self._lines = Lines(self._lines.count)

    def capture_all(self) -> None:
        """Run every shape that has a graph, on nothing but padding."""
        nothing = Rows.read((), self._model.config.vocab_size, self._board)
        views, write_slots = self._by_view(self._translate(nothing, []))
        for shape in self._graphs.all_shapes(views):
            self._graphs.run(self._forward, shape, shape.pack(nothing, [], write_slots))

    def launch(self, rows: Rows) -> Pass:
        lines, reassigned = self._lines.assign([row.request_id for row in rows.records])
        if self.drafter:
            self.drafter.forget(reassigned)
        addresses = self._translate(rows, lines)
        views, write_slots = self._by_view(addresses)
        longest_row = int((rows.ends - rows.starts).max())
        shape = self._graphs.shape(len(rows.tokens), len(lines), longest_row, views)
        hidden = self._graphs.run(self._forward, shape, shape.pack(rows, lines, write_slots))
        for cache, own in zip(self._caches, addresses, strict=True):
            if own.staged:
                cache.pool.copy(own.staged, 1)
        return Pass(hidden, np.array(lines), self._caches[0], addresses[0])

    def _translate(self, rows: Rows, lines: list[int]) -> list[Addresses]:
        addresses = [cache.translate(rows, lines) for cache in self._caches]
        if self._moves != sum(cache.moves for cache in self._caches):
            self._forget_graphs()
        return addresses

    def _by_view(self, addresses: list[Addresses]) -> tuple[tuple[View, ...], list[np.ndarray]]:
        views = tuple(View(addresses[number].tables, window) for number, window in self._views)
        return views, [addresses[number].write_slots for number, _ in self._views]

    def _forget_graphs(self) -> None:
        """Graphs hold the addresses of the pools and tables, so they go when one has grown."""
        model, sizes = self._model, self._model.config
        heads = Heads(sizes.num_heads, sizes.num_kv_heads, sizes.head_size, model.dtype)
        self._graphs = Graphs(self._config, heads, model.device)
        self._moves = sum(cache.moves for cache in self._caches)
        layers = {
            layer: (kv[0], kv[1], self._views.index((number, sizes.layer_windows[layer])))
            for number, cache in enumerate(self._caches)
            for layer, kv in zip(cache.layout.layers, cache.pool.kv, strict=False)
        }
        needs_tokens = self.drafter or sizes.repetition_penalty != 1
        slot_tokens = self._caches[0].pool.tokens if needs_tokens else None
        in_order = [layers[layer] for layer in sorted(layers)]
        self._forward = partial(_forward, model, self._board, in_order, slot_tokens)


def _forward(
    model: Llama,
    board: Board,
    layers: Sequence[tuple[Tensor, Tensor, int]],
    slot_tokens: Tensor | None,
    shape: Shape,
    packed: Tensor,
) -> Tensor:
    """What a graph holds. Each of `layers` is its keys, its values and the number of its view."""
    tokens, positions, views = shape.unpack(packed)
    tokens = board.resolve(tokens)
    if slot_tokens is not None:
        as_heads, (write_slots, _) = tokens.view(-1, 1, 1), views[0]
        write_kv(slot_tokens, slot_tokens, as_heads, as_heads, write_slots)
    caches = [LayerCache(keys, values, *views[view]) for keys, values, view in layers]
    return model.hidden_states(tokens, positions, caches)


def _pool(model: Llama, sharers: Sequence[CacheLayout]) -> Pool:
    layers = max(len(layout.layers) for layout in sharers)
    frame_size = math.lcm(*(layout.block_size for layout in sharers))
    return Pool(model, layers, sharers[0].num_blocks, frame_size)
